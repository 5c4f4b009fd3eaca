import os
import sys

import pytest

from rankcall.collect.gpu import count
from rankcall.collect.gpu.count import count_devices
from rankcall.model.finding import Refusal

from support.fake_nvml import Card, fake_nvml

INTEL = (
    "from types import SimpleNamespace as N\nprint('hello')\nxpu = N(is_available=lambda: True, device_count=lambda: 3)"
)


@pytest.fixture
def with_torch(tmp_path, monkeypatch):
    """The environment of a host without NVML, whose torch is this source."""
    monkeypatch.setattr(count, "query_gpus", lambda environ: None)

    def environ(source):
        (tmp_path / "torch.py").write_text(source)
        return {"PYTHONPATH": str(tmp_path)}

    return environ


def test_nvml_counts_the_visible_gpus_without_the_ranks_python(tmp_path):
    environ = os.environ | fake_nvml(tmp_path, 4)
    environ.pop("CUDA_VISIBLE_DEVICES", None)
    assert count_devices("/no/python", environ) == 4
    assert count_devices("/no/python", environ | {"CUDA_VISIBLE_DEVICES": "3,1"}) == 2


def test_slices_of_a_gpu_are_counted_by_torch_since_cuda_shows_a_process_only_one(tmp_path):
    (tmp_path / "torch.py").write_text(INTEL.replace("xpu", "cuda").replace("3", "1"))
    environ = {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "MIG-a,MIG-b"}
    assert count_devices(sys.executable, environ | fake_nvml(tmp_path, [Card(mig=True)])) == 1


def test_without_nvml_the_ranks_torch_counts_other_makes(with_torch):
    assert count_devices(sys.executable, with_torch(INTEL)) == 3
    assert count_devices(sys.executable, with_torch("raise ImportError")) == 0


def test_a_torch_that_hangs_is_not_taken_for_a_host_without_gpus(with_torch, monkeypatch):
    monkeypatch.setattr(count, "TIMEOUT", 0.3)
    with pytest.raises(Refusal, match="could not be counted"):
        count_devices(sys.executable, with_torch("import time; time.sleep(60)"))


@pytest.mark.gpu
def test_the_count_is_torchs_own():
    import torch

    assert count_devices(sys.executable, os.environ) == torch.cuda.device_count()
