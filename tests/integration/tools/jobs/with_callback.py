"""LLaMA-Factory takes callbacks only from a script."""

from callbacks import CountTokens
from llamafactory.train.tuner import run_exp

run_exp(callbacks=[CountTokens()])
