"""Plugins for axolotl."""

import callbacks
from axolotl.integrations.base import BasePlugin


class OnCpu(BasePlugin):
    """With several ranks, axolotl maps the model to the GPU of each."""

    def load_datasets(self, cfg, preprocess=False):  # The only hook between the making of that map and its use.
        cfg.device_map = None


class CountTokens(BasePlugin):
    def add_callbacks_pre_trainer(self, cfg, model):
        return [callbacks.CountTokens()]


class AverageLoss(BasePlugin):
    def add_callbacks_pre_trainer(self, cfg, model):
        return [callbacks.AverageLoss()]
