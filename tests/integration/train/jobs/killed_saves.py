"""Saves over a checkpoint again and again, and is killed with SIGKILL at each file operation in turn."""

import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

import torch

from rankcall import Accelerator
from rankcall.utils import CheckpointError, ProjectConfiguration

FILE_EVENTS = ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir")


class Counter:
    value = 0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def job(version, **project):
    """Everything in its checkpoint tells the version."""
    accelerator, counter = Accelerator(project_config=ProjectConfiguration(**project)), Counter()
    model = torch.nn.Linear(1, 1).requires_grad_(False)
    model.weight.fill_(version)
    counter.value = accelerator.step = version
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=version))
    accelerator.register_for_checkpointing(counter)
    hooked = Counter()

    def save_hook(models, weights, folder):
        Path(folder, "average.txt").write_text(str(version))
        Path(folder, f"sample-{version - 1}.txt").unlink(missing_ok=True)
        Path(folder, f"sample-{version}.txt").touch()

    def load_hook(models, folder):
        hooked.value = int(Path(folder, "average.txt").read_text())
        assert [path.name for path in Path(folder).glob("sample-*")] == [f"sample-{hooked.value}.txt"]

    def versions():
        return {model.weight.item(), optimizer.param_groups[0]["lr"], counter.value, accelerator.step, hooked.value}

    accelerator.register_save_state_pre_hook(save_hook)
    accelerator.register_load_state_pre_hook(load_hook)
    return accelerator, versions


def killed_at(moment, action):
    """False if the action ended before that many file operations."""
    if (child := os.fork()) == 0:
        count = itertools.count()
        sys.addaudithook(
            lambda event, _: event in FILE_EVENTS and next(count) == moment and os.kill(os.getpid(), signal.SIGKILL)
        )
        action()
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def outcomes(folder, first_save, **project):
    found = []
    for moment in itertools.count():
        shutil.rmtree("out", ignore_errors=True)
        if first_save:
            job(1, **project)[0].save_state(folder)
            Path(folder or "out", "notes.txt").write_text("mine")
        saver = job(2, **project)[0]
        saver.save_iteration = 1
        killed = killed_at(moment, lambda saver=saver: saver.save_state(folder, safe_serialization=False))
        reader, versions = job(0, **project)
        try:
            reader.load_state(folder)
        except CheckpointError:
            assert not first_save and not Path(folder).exists()
        (version,) = versions()
        found.append(int(version))
        assert not first_save or Path(folder or "out", "notes.txt").read_text() == "mine"
        reader.save_state(folder)
        if folder:
            assert not list(Path("out").rglob(".*")), "the next save leaves nothing of the killed one"
        if not killed:
            assert found == sorted(found) and len(found) > 10
            return set(found)


assert outcomes("out/state", first_save=True) == {1, 2}
assert outcomes("out/state", first_save=False) == {0, 2}
assert outcomes(None, first_save=True, project_dir="out", automatic_checkpoint_naming=True, total_limit=1) == {1, 2}
