"""The Trainer, DeepSpeed, `rankcall test` and rankcall's Accelerator, each on two NCCL ranks."""

import importlib.util
import json

import pytest

from gpu import judge
from gpu.nodes import JOBS, on_cpu
from support import ROOT, bert

pytestmark = pytest.mark.gpu

ZERO_3 = {
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
    "bf16": {"enabled": "auto"},
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
}
ZERO = "--use_deepspeed --deepspeed_multinode_launcher standard --gradient_accumulation_steps 1 --zero_stage"
FSDP = "--use_fsdp --fsdp_version 2 --fsdp_cpu_ram_efficient_loading false"
STRATEGIES = {
    "ddp": "--multi_gpu",
    "fsdp2": f"{FSDP} --fsdp_auto_wrap_policy SIZE_BASED_WRAP --fsdp_min_num_params 1000",
    "zero2": f"{ZERO} 2",
    "zero3": f"{ZERO} 3",
}


def needs(*packages):
    for package in packages:
        if not importlib.util.find_spec(package):
            pytest.skip(f"needs {package}")


def flags(strategy, precision):
    if strategy.startswith("zero"):
        needs("deepspeed")
    chosen = "--cpu" if strategy == "ddp" and on_cpu() else STRATEGIES[strategy]
    return f"{chosen} --mixed_precision {precision}".split()


def assert_not_accused(job):
    assert [each for node in job.nodes for each in judge.accusations(node.report["findings"])] == [], job.output


@pytest.mark.parametrize("strategy", ["ddp", "zero3"])
def test_trainer(strategy, launch, tmp_path):
    needs("transformers", "accelerate")
    script = [ROOT / "examples/bert/with_trainer.py"]
    if strategy == "zero3":
        needs("deepspeed")
        (config := tmp_path / "zero3.json").write_text(json.dumps(ZERO_3))
        script += ["--deepspeed", config]
    job = launch("accelerate", [*flags("ddp", "bf16" if strategy == "ddp" else "no"), *script]).wait()
    bert.assert_trained(job.stdout, 2)
    assert_not_accused(job)


@pytest.mark.parametrize(
    ("strategy", "precision", "words"),
    [("ddp", "fp16", "DDP in fp16"), ("fsdp2", "no", "FSDP in fp32"), ("zero3", "bf16", "DeepSpeed in bf16")],
    ids=["ddp", "fsdp2", "zero3"],
)
def test_rankcall_test(strategy, precision, words, launch):
    job = launch("test", flags(strategy, precision)).wait()
    measured = json.loads((job.nodes[0].run_dir / "measurements.json").read_text())
    assert (measured["ranks"], measured["backend"]) == (2, "gloo" if on_cpu() else "nccl")
    training = next(stage for stage in measured["stages"] if stage["name"] == "training")
    assert training["result"] == "passed" and words in training["reason"], training
    assert_not_accused(job)


@pytest.mark.parametrize(
    ("strategy", "precision"), [("ddp", "bf16"), ("ddp", "fp16"), ("fsdp2", "bf16"), ("zero2", "bf16")]
)
def test_accelerator_gives_accelerates_losses(strategy, precision, launch, record_property):
    needs("accelerate")
    command = [*flags(strategy, precision), JOBS / "accelerated.py"]
    jobs = [launch("accelerate", [*command, library]) for library in ("accelerate", "rankcall")]
    differences = []
    for rank in (0, 1):
        theirs, ours = (json.loads((job.wait().folder / f"rank{rank}.json").read_text()) for job in jobs)
        assert (ours["kind"], ours["device"]) == (theirs["kind"], "cpu" if on_cpu() else "cuda")
        assert ours["losses"] == pytest.approx(theirs["losses"], rel=1e-3)
        assert sum(ours["losses"][-5:]) < sum(ours["losses"][:5]) / 2
        differences += [abs(a - b) for a, b in zip(ours["losses"], theirs["losses"], strict=True)]
    record_property("result", f"the largest difference in a step's loss is {max(differences):.1e}")
    for job in jobs:
        assert_not_accused(job)
