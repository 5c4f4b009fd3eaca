"""A save removes only what rankcall wrote and has replaced."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from rankcall.train.checkpoint import hook_files
from rankcall.utils import RankcallWarning

from integration.train.jobs.common import Net, fresh


def tree(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def saving_with(hook):
    accelerator = fresh()
    accelerator.prepare(Net())
    accelerator.register_save_state_pre_hook(lambda models, weights, folder: hook(Path(folder), accelerator.step))
    return accelerator


def test_hooks_find_append_to_link_rename_and_remove_what_they_wrote_before(tmp_path):
    def hook(folder, step):
        with (folder / "history.txt").open("a") as history:
            print(step, file=history)
        (folder / f"model_{step}.safetensors").write_text(str(step))  # A name that could be ours.
        (folder / f"samples-{step}").mkdir()
        (folder / f"samples-{step}" / "a.png").touch()
        if step == 1:
            (folder / "best").symlink_to(folder / "model_1.safetensors")
            (folder / "empty").mkdir()
            (tmp_path / "newest").symlink_to(folder)
        if step == 3:
            shutil.rmtree(folder / "samples-1")
            (folder / "model_2.safetensors").rename(folder / "previous")
            (folder / "best samples").symlink_to(folder / "samples-2")

    accelerator, out = saving_with(hook), tmp_path / "out"
    for accelerator.step in (1, 2, 3):
        accelerator.save_state(out)
    assert (out / "history.txt").read_text() == "1\n2\n3\n"
    assert [(out / name).read_text() for name in ("best", "previous", "model_3.safetensors")] == ["1", "2", "3"]
    assert sorted(path.name for path in out.glob("*samples*")) == ["best samples", "samples-2", "samples-3"]
    assert (out / "best samples" / "a.png").exists() and (out / "empty").is_dir()
    assert not (out / "model_2.safetensors").exists() and (tmp_path / "newest").resolve() == out
    before = tree(out)
    fresh().save_state(out)
    assert {str(name) for name in before.keys() - tree(out).keys()} == {"model.safetensors"}


def test_a_hook_appends_to_a_file_that_the_script_made(tmp_path):
    (tmp_path / "logs").mkdir()
    with (tmp_path / "logs" / "train.txt").open("a", buffering=1) as log:
        print("script", file=log)
        saving_with(lambda folder, _: os.system(f"echo hook >> '{folder}/logs/train.txt'")).save_state(tmp_path)
        print("script again", file=log)
    assert (tmp_path / "logs" / "train.txt").read_text() == "script\nhook\nscript again\n"


def test_a_hook_that_fails_halfway_changes_nothing(tmp_path):
    def hook(folder, step):
        (folder / "average.pt").write_text(f"step {step}")
        (folder / "notes.txt").unlink(missing_ok=True)
        assert step == 0

    accelerator = saving_with(hook)
    accelerator.save_state(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    before, accelerator.step = tree(tmp_path), 1
    with pytest.raises(AssertionError):
        accelerator.save_state(tmp_path)
    assert tree(tmp_path) == before


def test_a_growing_folder_is_not_copied_whole_at_each_save(tmp_path, monkeypatch):
    monkeypatch.setattr(hook_files, "_EXTRA_COPY_BYTES", 0)
    copies = []

    def hook(folder, step):
        copies.append([path.name for path in folder.glob("average-*") if path.stat().st_nlink == 1])
        (folder / f"average-{step}").write_bytes(bytes(10**6))
        os.utime(folder / f"average-{step}", (step, step))

    accelerator = saving_with(hook)
    for accelerator.step in range(6):
        accelerator.save_state(tmp_path)
    assert sorted(copies[-1]) == ["average-3", "average-4"] and len(list(tmp_path.glob("average-*"))) == 6


def test_hook_files_survive_where_the_manifest_does_not_list_them_apart(tmp_path):
    saving_with(lambda folder, _: (folder / "average.pt").touch()).save_state(tmp_path)
    manifest = json.loads((tmp_path / "rankcall.json").read_text())
    del manifest["hook_files"], manifest["removed"]
    (tmp_path / "rankcall.json").write_text(json.dumps(manifest))
    fresh().save_state(tmp_path)
    assert (tmp_path / "average.pt").exists() and not (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_file_that_is_saved_again_keeps_its_mode(tmp_path, mode):
    accelerator = fresh()
    model = accelerator.prepare(Net())

    def save_all():
        accelerator.save({}, tmp_path / "object.pt")
        accelerator.save_model(model, tmp_path / "model")
        accelerator.save_state(tmp_path / "state")
        return [path for path in tmp_path.rglob("*") if path.is_file()]

    for path in save_all():
        path.chmod(mode)
    assert {path.stat().st_mode & 0o777 for path in save_all()} == {mode}


@pytest.mark.parametrize("safe", [True, False])
@pytest.mark.parametrize("size", ["1.5KB", "1GB"])
@pytest.mark.filterwarnings("ignore:.*already holds")
def test_exporting_into_a_checkpoint_leaves_it_and_the_users_files_whole(tmp_path, safe, size):
    accelerator = fresh()
    model = accelerator.prepare(Net())
    accelerator.save_state(tmp_path, safe_serialization=safe)
    mine = [tmp_path / name for name in ("model.bin", "model-00001-of-00099.safetensors")]
    for path in mine:
        path.touch()
    for seed in (1, 2):
        accelerator.save_model(Net(seed), tmp_path, size, safe)
    model.load_state_dict(Net(seed=3).state_dict())
    accelerator.load_state(tmp_path)
    torch.testing.assert_close(model.state_dict(), Net().state_dict(), atol=0, rtol=0)
    accelerator.save_state(tmp_path, safe_serialization=safe)
    assert all(path.exists() for path in mine) and not list(tmp_path.glob("checkpoint-*"))


def test_exporting_a_checkpoints_own_weights_into_it_keeps_one_copy(tmp_path):
    accelerator = fresh()
    model = accelerator.prepare(Net())
    before = tree(accelerator.save_state(tmp_path))
    accelerator.save_model(model, tmp_path)
    assert tree(tmp_path) == before


def test_another_programs_weights_are_left_and_the_user_is_told_that_they_come_first(tmp_path):
    save_file({"theirs": torch.ones(1)}, tmp_path / "model.safetensors")
    with pytest.warns(RankcallWarning, match="`from_pretrained` will load that file"):
        fresh().save_model(Net(), tmp_path, "1.5KB")
    assert list(load_file(tmp_path / "model.safetensors")) == ["theirs"]


def test_an_export_in_fewer_parts_removes_the_earlier_parts(tmp_path):
    fresh().save_model(Net(), tmp_path, "1.5KB")
    fresh().save_model(Net(), tmp_path)
    assert os.listdir(tmp_path) == ["model.safetensors"]


def test_an_offloaded_model_is_saved_whole_and_an_empty_one_is_refused(tmp_path):
    pytest.importorskip("accelerate")
    from rankcall import disk_offload, init_empty_weights

    accelerator, model = fresh(), disk_offload(Net(), tmp_path / "offloaded", "cpu")
    assert model.blocks[0].inner.weight.is_meta
    accelerator.save_model(model, tmp_path, safe_serialization=False)
    torch.testing.assert_close(torch.load(tmp_path / "pytorch_model.bin"), Net().state_dict(), atol=0, rtol=0)
    with init_empty_weights(), pytest.raises(RuntimeError, match="is on the meta device"):
        accelerator.save_model(Net(), tmp_path)
