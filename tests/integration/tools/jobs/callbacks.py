"""Trainer callbacks that communicate on the main rank alone."""

import torch
import torch.distributed as dist
from transformers import TrainerCallback


class CountTokens(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.is_world_process_zero and state.global_step == 3:
            dist.all_reduce(torch.tensor([128, 64]))


class AverageLoss(TrainerCallback):
    """Its call is like the one that the Trainer makes next, so the two pair up and the job hangs in a later one."""

    def on_step_end(self, args, state, control, **_):
        if state.is_world_process_zero and state.global_step == 3:
            dist.all_gather([torch.zeros(1), torch.zeros(1)], torch.ones(1))
