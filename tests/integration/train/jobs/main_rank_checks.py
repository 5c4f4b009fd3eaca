"""Runs on two ranks: `save_state` on rank 0 alone, on all ranks, and on ranks that come early or late."""

import json
import os
import time
from pathlib import Path
from unittest import mock

import torch
from common import Net, Run, bare_torch, fresh, raises, run_checks, warns

from rankcall import PartialState, utils
from rankcall.train.checkpoint import main_rank

RANK = PartialState().process_index
WEIGHTS, _ = bare_torch()


def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.01)


def listed(folder):
    return json.loads(Path(folder, "rankcall.json").read_text())["files"]


def next_random_number_after_loading(accelerator, folder):
    torch.manual_seed(100 + RANK)
    accelerator.load_state(folder)
    return torch.rand(1)


def check_rank_0_saves_alone_while_the_others_train_on():
    Run().epoch(save_at=2, folder="alone", savers=[0]).assert_weights(WEIGHTS)
    assert "random_states_1.pkl" not in os.listdir("alone")
    resumed = Run(Net(seed=5))
    resumed.accelerator.load_state("alone")
    resumed.epoch(skip=2).assert_weights(WEIGHTS)


def check_ranks_that_are_seeded_alike_take_rank_0s_random_state_and_others_keep_their_own():
    accelerator = fresh()
    accelerator.register_save_state_pre_hook(lambda *_: torch.rand(1))  # As one does that builds a model.
    utils.set_seed(1)
    if RANK == 0:
        accelerator.save_state("seeds")
    expected = torch.rand(1)
    utils.set_seed(2)
    accelerator.load_state("seeds")
    assert torch.rand(1) == expected
    with warns("has no random state of rank 1", on_rank=1):
        drawn = next_random_number_after_loading(accelerator, "seeds")
    assert drawn == (torch.rand(1, generator=torch.Generator().manual_seed(101)) if RANK else expected)


def check_a_rank_that_comes_after_the_save_still_resumes_exactly():
    accelerator = fresh()
    accelerator.register_save_state_pre_hook(lambda models, weights, folder: Path(folder, f"hook-{RANK}").touch())
    torch.manual_seed(RANK)
    if RANK:
        wait_for("late")
    accelerator.save_state("late")
    expected = torch.rand(1)
    assert next_random_number_after_loading(accelerator, "late") == expected
    assert "random_states_1.pkl" not in listed("late") and {"hook-0", "hook-1"} <= set(os.listdir("late"))


def check_rank_0_waits_for_a_rank_that_called_from_this_line_before():
    accelerator = fresh()
    for _ in range(2):
        accelerator.wait_for_everyone()
        time.sleep(RANK * 0.5)
        accelerator.save_state("again")
    assert "random_states_1.pkl" in listed("again")


def check_rank_0_stops_waiting_for_ranks_that_wait_for_it():
    accelerator = fresh()
    with mock.patch.object(main_rank, "_SAME_LINE_TIMEOUT"):
        for main_rank._SAME_LINE_TIMEOUT in (0.1, 0.1, 3600):
            with accelerator.main_process_first():
                accelerator.save_state("in turn")
            accelerator.wait_for_everyone()
    assert "random_states_1.pkl" in os.listdir("in turn")


def check_an_early_rank_is_not_taken_in_by_a_save_that_rank_0_made_alone():
    run = Run().epoch(save_at=2, folder="mixed", savers=[0])
    if RANK == 0:
        run.accelerator.save_state("best")
        time.sleep(0.5)
    torch.manual_seed(RANK)
    run.accelerator.save_state("mixed")
    Path("mixed", f"done-{RANK}").touch()
    expected = torch.rand(1)
    assert next_random_number_after_loading(run.accelerator, "mixed") == expected


def check_a_save_by_rank_0_alone_leaves_no_older_state_of_the_others():
    accelerator = fresh()
    if RANK == 0:
        accelerator.save_state("late")
        assert not [name for name in os.listdir("late") if name.endswith("_1.pkl")]
        assert "hook-1" in os.listdir("late")


def check_hooks_share_one_folder_and_may_hold_collectives():
    def hook(models, weights, folder):
        Path(folder, f"part-{RANK}").write_text(str(RANK))
        accelerator.wait_for_everyone()
        if RANK == 0:
            Path(folder, "merged").write_text("".join(Path(folder, f"part-{rank}").read_text() for rank in range(2)))

    accelerator = fresh()
    accelerator.register_save_state_pre_hook(hook)
    os.makedirs("hooked", exist_ok=True)
    accelerator.save_state("hooked")
    assert Path("hooked/merged").read_text() == "01"


def check_a_hook_that_fails_on_one_rank_fails_the_save_on_both():
    def hook(models, weights, folder):
        accelerator.wait_for_everyone()
        if RANK:
            raise OSError("no quota")

    accelerator = fresh()
    accelerator.register_save_state_pre_hook(hook)
    with raises(OSError if RANK else utils.CheckpointError, "no quota"):
        accelerator.save_state("failed")
    accelerator.wait_for_everyone()
    assert not [name for name in os.listdir() if "failed" in name]


def check_automatic_names_follow_rank_0s_count():
    accelerator = fresh(project_config=utils.ProjectConfiguration("series", None, True, total_limit=2))
    optimizer = accelerator.prepare(torch.optim.SGD(Net().parameters(), 0.1))
    for _ in range(2):
        if RANK == 0:
            accelerator.save_state()
        optimizer.step()
    assert accelerator.save_state() == Path("series/checkpoints/checkpoint_2") and accelerator.save_iteration == 3
    accelerator.wait_for_everyone()
    assert sorted(os.listdir("series/checkpoints")) == ["checkpoint_1", "checkpoint_2"]


def check_a_folder_for_each_rank_saves_rank_0s_and_warns():
    accelerator = Run().accelerator
    with warns("cannot see, in", on_rank=1):
        accelerator.save_state(f"stamp-{RANK}")
    assert "model.safetensors" in listed("stamp-0")


run_checks(globals())
