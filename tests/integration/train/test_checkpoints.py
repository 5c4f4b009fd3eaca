import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader, IterableDataset

from rankcall.train import seeds
from rankcall.utils import CheckpointError, DataLoaderConfiguration, ProjectConfiguration, RankcallWarning, set_seed

from integration.train.jobs import stored_checkpoints
from integration.train.jobs.common import Net, Run, bare_torch, data, fresh
from integration.train.ranks import JOBS, run
from support import DATA


def test_a_kill_at_any_moment_of_a_save_leaves_the_old_or_the_new_checkpoint(tmp_path):
    run(tmp_path, None, JOBS / "killed_saves.py")


@pytest.mark.netns  # For its root: it mounts a small disk, in a mount namespace of its own.
def test_a_full_disk_is_named_and_loses_nothing(tmp_path):
    script = """
import os, torch
from rankcall import Accelerator
from rankcall.utils import CheckpointError
accelerator = Accelerator()
model = accelerator.prepare(torch.nn.Linear(400, 400).requires_grad_(False))
saved = model.weight.clone()
accelerator.save_state("disk")
before = os.listdir("disk")
model.weight.zero_()
try:
    accelerator.save_state("disk")
except CheckpointError as error:
    print(error)
assert os.listdir("disk") == before
accelerator.load_state("disk")
assert torch.equal(model.weight, saved)
"""
    (tmp_path / "disk").mkdir()
    command = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=1m small disk && python -c "$0"', script]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "the disk is full" in result.stdout


def augment(rows):
    return torch.tensor(rows) + torch.rand(1) + random.random() + np.random.rand()


def history(folder, loader, save_at, resume=False, skip_by_hand=False, stop_at_save=False):
    """What three epochs of five batches see, with a random draw in each step as dropout makes."""
    accelerator = fresh()
    set_seed(7 if resume else 0)
    loader, seen = accelerator.prepare(loader()), []
    if resume:
        accelerator.load_state(folder)
    first, done = resume or (0, 0)
    for epoch in range(first, 3):
        skip, skipping = done if epoch == first else 0, epoch == first and not skip_by_hand
        for index, batch in enumerate(accelerator.skip_first_batches(loader, skip) if skipping else loader):
            if skip_by_hand and index < skip:
                continue
            seen.append((batch + torch.rand(1)).tolist())
            if len(seen) == save_at and not resume:
                if stop_at_save:
                    break
                accelerator.save_state(folder)
        if len(seen) == save_at and stop_at_save:
            accelerator.save_state(folder)
            break
    return seen


LOADERS = {
    "global shuffle": lambda: DataLoader(range(10), 2, shuffle=True),
    "own generator": lambda: DataLoader(range(10), 2, shuffle=True, generator=torch.Generator().manual_seed(1)),
    "random augmentation": lambda: DataLoader(range(10), 2, shuffle=True, collate_fn=augment),
    "workers": lambda: DataLoader(range(10), 2, shuffle=True, num_workers=1),
    "persistent workers": lambda: DataLoader(range(10), 2, shuffle=True, num_workers=1, persistent_workers=True),
    "persistent workers and own generator": lambda: DataLoader(
        range(10), 2, shuffle=True, num_workers=1, persistent_workers=True, generator=torch.Generator().manual_seed(1)
    ),
}


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize(("save_at", "resume"), [(1, (0, 1)), (7, (1, 2)), (9, (1, 4)), (10, (2, 0)), (10, (1, 5))])
def test_a_resumed_loop_sees_what_an_unbroken_one_sees(tmp_path, name, save_at, resume):
    unbroken = history(tmp_path, LOADERS[name], save_at)
    assert history(tmp_path, LOADERS[name], save_at, resume) == unbroken[save_at:]


def test_skipping_by_hand_repeats_the_workers_random_numbers(tmp_path):
    def loader():
        return DataLoader(range(10), 2, shuffle=True, collate_fn=augment, num_workers=1)

    assert history(tmp_path, loader, 7)[7:] == history(tmp_path, loader, 7, (1, 2), skip_by_hand=True)


def test_a_save_after_breaking_out_of_the_loop_resumes(tmp_path):
    unbroken = history(tmp_path, LOADERS["own generator"], None)
    history(tmp_path, LOADERS["own generator"], 7, stop_at_save=True)
    assert history(tmp_path, LOADERS["own generator"], 7, (1, 2)) == unbroken[7:]


class Resumable(IterableDataset):
    def __init__(self):
        self.next, self.produced = 0, []

    def __iter__(self):
        while self.next < 10:
            self.next += 1
            self.produced.append(self.next - 1)
            yield self.next - 1
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def test_a_stateful_stream_resumes_without_reading_again(tmp_path):
    pytest.importorskip("torchdata")
    options = DataLoaderConfiguration(use_stateful_dataloader=True)
    accelerator = fresh(dataloader_config=options)
    for batch in accelerator.prepare(DataLoader(Resumable(), 2)):
        if batch[0] == 2:
            accelerator.save_state(tmp_path)
    accelerator, stream = fresh(dataloader_config=options), Resumable()
    loader = accelerator.prepare(DataLoader(stream, 2))
    accelerator.load_state(tmp_path)
    assert torch.cat(list(loader)).tolist() == stream.produced == [4, 5, 6, 7, 8, 9]
    assert torch.cat(list(loader)).tolist() == list(range(10))


@pytest.mark.parametrize("safe", [True, False])
def test_accelerates_checkpoint_loads_and_accelerate_loads_ours(tmp_path, safe):
    accelerate = pytest.importorskip("accelerate")
    pytest.importorskip("torchdata")

    def prepared(library, seed):
        accelerator = library.Accelerator(
            dataloader_config=library.DataLoaderConfiguration(use_stateful_dataloader=True)
        )
        model = Net(seed)
        optimizer = torch.optim.AdamW(model.parameters())
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        return accelerator, *accelerator.prepare(model, optimizer, schedule, DataLoader(data(), 12))

    def finish(accelerator, model, optimizer, schedule, loader, save_at=None):
        for step, (tokens, _) in enumerate(loader, 1):
            accelerator.backward(model(tokens).mul(torch.rand(1)).square().mean())
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            if step == save_at:
                accelerator.save_state(tmp_path / "theirs", safe_serialization=safe)
        return model.state_dict()

    import rankcall

    expected = finish(*prepared(accelerate, 0), save_at=2)
    ours = prepared(rankcall, 5)
    ours[0].load_state(tmp_path / "theirs")
    torch.testing.assert_close(finish(*ours), expected, atol=0, rtol=0)
    ours[0].save_state(tmp_path / "ours", safe_serialization=safe)
    theirs = prepared(accelerate, 6)
    theirs[0].load_state(tmp_path / "ours")
    torch.testing.assert_close(theirs[1].state_dict(), expected, atol=0, rtol=0)


@pytest.mark.parametrize("name", stored_checkpoints.PRECISIONS)
def test_a_checkpoint_of_format_1_still_resumes(tmp_path, name):
    shutil.unpack_archive(DATA / "checkpoints-format-1.tar.xz", tmp_path)
    precision = stored_checkpoints.PRECISIONS[name]
    unbroken = stored_checkpoints.train(fresh(mixed_precision=precision))
    resumed = stored_checkpoints.train(fresh(mixed_precision=precision), resume_from=tmp_path / name)
    torch.testing.assert_close(resumed, unbroken[stored_checkpoints.SAVED_AT :])


def test_a_loader_resumes_from_a_state_with_more_or_fewer_fields():
    loader = fresh(dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=True)).prepare(
        DataLoader(range(3))
    )
    loader.load_state_dict({"position": 2, "added_later": True})
    assert [batch.item() for batch in loader] == [2]


def test_a_learning_rate_worked_out_with_numpy_resumes(tmp_path):
    def prepared():
        accelerator, optimizer = fresh(), torch.optim.SGD(Net().parameters(), 0.5)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step))
        return accelerator, *accelerator.prepare(optimizer, schedule)

    accelerator, optimizer, schedule = prepared()
    optimizer.step()
    schedule.step()
    accelerator.save_state(tmp_path)
    accelerator, optimizer, schedule = prepared()
    accelerator.load_state(tmp_path)
    assert schedule.get_last_lr() == [optimizer.param_groups[0]["lr"]] == [0.5 * np.cos(1)]


def test_weights_that_share_only_their_memory_resume(tmp_path):
    def prepared(seed):
        accelerator, model = fresh(), Net(seed)
        model.head.weight = torch.nn.Parameter(model.embed.weight)
        return accelerator, accelerator.prepare(model)

    accelerator, saved = prepared(0)
    accelerator.save_state(tmp_path)
    accelerator, loaded = prepared(5)
    accelerator.load_state(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), atol=0, rtol=0)


def test_a_lone_process_keeps_the_random_state_of_every_gpu(monkeypatch):
    states = {0: "first", 1: "second"}
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(states))
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: states[device.index or 0])
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: states.update({device.index or 0: state}))
    saved = seeds.all_states(torch.device("cuda"))
    states.update({0: "moved", 1: "moved"})
    seeds.restore_all_states(saved, torch.device("cuda"))
    assert states == {0: "first", 1: "second"}


def test_hooks_take_over_the_weights(tmp_path):
    def save(models, weights, folder):
        Path(folder, "custom").mkdir()
        torch.save(weights.pop(), Path(folder, "custom", "net.pt"))

    def load(models, folder):
        models.pop().load_state_dict(torch.load(Path(folder, "custom", "net.pt")))

    first, second = Run(), Run(Net(seed=5))
    handle = first.accelerator.register_save_state_pre_hook(save)
    first.epoch(save_at=2, folder=tmp_path)
    assert not (tmp_path / "model.safetensors").exists()
    with pytest.raises(CheckpointError, match="register its load hook"):
        second.accelerator.load_state(tmp_path)
    second.accelerator.register_load_state_pre_hook(load)
    second.accelerator.load_state(tmp_path)
    second.epoch(skip=2).assert_weights(bare_torch()[0], tolerance=0)
    handle.remove()
    first.accelerator.save_state(tmp_path)
    assert (tmp_path / "model.safetensors").exists() and (tmp_path / "custom" / "net.pt").exists()


def test_automatic_names_keep_the_newest_and_go_on_after_a_resume(tmp_path):
    def project():
        return ProjectConfiguration(tmp_path, automatic_checkpoint_naming=True, total_limit=2)

    accelerator = fresh(project_config=project())
    (tmp_path / "checkpoints" / "best").mkdir(parents=True)
    for accelerator.step in range(11):
        accelerator.save_state()
    accelerator = fresh(project_config=project())
    accelerator.save_iteration = 10
    with pytest.raises(CheckpointError, match="It exists"):
        accelerator.save_state()
    accelerator.load_state()
    assert accelerator.step == 10
    assert accelerator.save_state() == tmp_path / "checkpoints" / "checkpoint_11"
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["best", "checkpoint_10", "checkpoint_11"]


def change_manifest(folder, **changes):
    manifest = folder / "rankcall.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda folder: os.truncate(folder / "optimizer.bin", 10),
            r"optimizer.bin was saved with \d+ bytes and now has 10",
        ),
        (lambda folder: (folder / "model.safetensors").unlink(), "now is missing"),
        (lambda folder: change_manifest(folder, format=2), "has format 2, and this rankcall reads up to 1"),
        (lambda folder: (folder / "rankcall.json").write_text('{"format": 7}'), "has format 7.*Upgrade rankcall"),
        (lambda folder: (folder / "rankcall.json").write_text("{"), "rankcall.json is damaged"),
        (lambda folder: folder.rename(folder.with_name("other")), "no such folder"),
    ],
)
def test_a_damaged_checkpoint_is_explained(tmp_path, damage, message):
    accelerator = Run().accelerator
    damage(accelerator.save_state(tmp_path / "state"))
    with pytest.raises(CheckpointError, match=message):
        accelerator.load_state(tmp_path / "state")


def test_a_manifest_cannot_make_a_save_remove_files_elsewhere(tmp_path):
    accelerator = fresh()
    (tmp_path / "precious").touch()
    change_manifest(accelerator.save_state(tmp_path / "state"), files={"../precious": 0})
    accelerator.save_state(tmp_path / "state")
    assert (tmp_path / "precious").exists()


def test_a_forgotten_registration_is_explained(tmp_path):
    accelerator = fresh()
    with pytest.raises(ValueError, match="give it state_dict"):
        accelerator.register_for_checkpointing(object())
    accelerator.register_for_checkpointing(Net())
    accelerator.save_state(tmp_path)
    with pytest.raises(CheckpointError, match="holds 1 registered objects, and this run has 0"):
        fresh().load_state(tmp_path)


def test_a_save_between_steps_warns_of_the_lost_gradients(tmp_path):
    with pytest.warns(RankcallWarning, match="accumulated so far"):
        Run(gradient_accumulation_steps=2).epoch(save_at=1, folder=tmp_path)


def test_save_model_splits_large_weights_and_removes_older_files(tmp_path):
    accelerator, model = fresh(), Net()
    accelerator.save_model(model, tmp_path)
    accelerator.save_model(model, tmp_path, max_shard_size="1.5KB")
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert (
        set(os.listdir(tmp_path)) == {*index.values(), "model.safetensors.index.json"} and len(set(index.values())) > 1
    )
    expected = {name: value for name, value in model.state_dict().items() if name != "head.weight"}
    torch.testing.assert_close({name: load_file(tmp_path / file)[name] for name, file in index.items()}, expected)


def test_a_failed_save_keeps_the_old_file(tmp_path):
    accelerator = fresh()
    accelerator.save([1], tmp_path / "value.pt")
    with pytest.raises(Exception, match=r"pickle|local object"):
        accelerator.save([lambda: 2], tmp_path / "value.pt")
    assert os.listdir(tmp_path) == ["value.pt"] and torch.load(tmp_path / "value.pt") == [1]
