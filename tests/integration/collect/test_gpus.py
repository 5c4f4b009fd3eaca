import os
import subprocess

import pytest

from rankcall.collect.gpu import query
from rankcall.collect.gpu.query import query_gpus

from support.fake_nvml import DRIVER_MISMATCH, EXCLUSIVE, GIB, GPU_IS_LOST, Card, bus_id, fake_nvml, uuid


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    return fake_nvml(tmp_path_factory.mktemp("gpus"), [Card(), Card(70 * GIB, EXCLUSIVE, 4242), Card(), Card()])


def test_each_card_is_described(four):
    facts = query_gpus(four)
    assert (facts.driver, facts.cuda, len(facts.visible), facts.trouble) == ("550.54.15", 12040, 4, "")
    taken = facts.visible[1]
    assert (taken.uuid, taken.bus_id, taken.memory, taken.used) == (uuid(1), bus_id(1), 80 * GIB, 70 * GIB)
    assert (taken.mode, list(taken.processes), taken.mig) == ("exclusive", [4242], False)


@pytest.mark.parametrize(
    ("wanted", "left"),
    [
        ("", []),
        ("-1", []),
        ("2, 0", [2, 0]),
        ("0,7,1", [0]),
        ("1,1", []),
        ("NoDevFiles", []),
        (f"{uuid(3)},GPU-00000001", [3, 1]),
        ("GPU-0000000", []),
    ],
)
def test_visible_devices_are_chosen_as_cuda_does(four, wanted, left):
    assert [gpu.index for gpu in query_gpus({**four, "CUDA_VISIBLE_DEVICES": wanted}).visible] == left


def test_lost_card_is_present_and_not_visible(tmp_path):
    facts = query_gpus(fake_nvml(tmp_path, [Card(error=GPU_IS_LOST), Card()]))
    assert facts.present[0].fault and [gpu.index for gpu in facts.visible] == [1]


def test_sick_driver_is_trouble_and_not_an_empty_node(tmp_path, monkeypatch):
    assert "mismatch" in query_gpus(fake_nvml(tmp_path, 2, init_error=DRIVER_MISMATCH)).trouble
    monkeypatch.setattr(query, "TIMEOUT", 0.5)
    assert "no answer within 0.5 s" in query_gpus(fake_nvml(tmp_path, 2, hangs=True)).trouble


@pytest.mark.skipif(any(map(os.path.exists, query.DRIVER_SIGNS)), reason="this machine has a driver")
def test_machine_without_a_driver_starts_no_process(tmp_path, monkeypatch):
    monkeypatch.delattr(subprocess, "Popen")
    assert query_gpus({"LD_LIBRARY_PATH": str(tmp_path)}) is None


@pytest.mark.gpu
def test_real_driver_agrees_with_torch():
    import torch

    assert len(query_gpus(os.environ).visible) == torch.cuda.device_count()
