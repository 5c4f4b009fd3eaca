"""The BERT example with only its imports changed, and a PEFT LoRA model, under every strategy."""

import re
import sys

import pytest
import torch

from integration.train.ranks import EXAMPLES, JOBS, REDIRECT, run

pytest.importorskip("transformers")
slow = pytest.mark.slow

# The ranks add up the same gradients in another order, and nothing else differs.
LOSS_TOLERANCE = 1e-3
STRATEGIES = {
    "ddp": {},
    "fsdp": {
        "ACCELERATE_USE_FSDP": "true",
        "FSDP_VERSION": 2,
        "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP",
        "FSDP_CPU_RAM_EFFICIENT_LOADING": "true",
    },
    **{f"zero{n}": {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": n} for n in (1, 2, 3)},
}


def bert(folder, size, *options, env=None):
    """Each rank's first loss, last loss and checksum."""
    outcome = run(folder, size, REDIRECT, EXAMPLES / "bert" / "with_accelerate.py", *options, env=env)
    pattern = rf"of {size or 1}: first loss (\S+) last loss (\S+) checksum (\S+)"
    results = {tuple(map(float, re.search(pattern, output).groups())) for output in outcome.outputs}
    assert len(results) == 1, outcome.text
    return results.pop()


@pytest.fixture(scope="module")
def one_process_losses(tmp_path_factory):
    first, last, _ = bert(tmp_path_factory.mktemp("alone"), None)
    assert last < first - 1
    return first, last


@pytest.mark.parametrize("name", ["ddp", *(pytest.param(name, marks=slow) for name in STRATEGIES if name != "ddp")])
def test_bert_trains_saves_and_resumes(tmp_path, one_process_losses, name):
    unbroken = bert(tmp_path, 2, "--save_to", "saved", env=STRATEGIES[name])
    assert unbroken[:2] == pytest.approx(one_process_losses, abs=LOSS_TOLERANCE)
    kind = {"ddp": "model.safetensors", "fsdp": "pytorch_model_fsdp_0"}.get(name, "pytorch_model")
    assert (tmp_path / "saved" / kind).exists()
    resumed = bert(tmp_path, 2, "--resume_from", "saved", env=STRATEGIES[name])
    assert resumed[0] < unbroken[0] - 1
    assert resumed[1:] == unbroken[1:]


@pytest.fixture(scope="module")
def lora_base(tmp_path_factory):
    """A saved base model, and the adapter that one process trains on it."""
    pytest.importorskip("peft")
    folder = tmp_path_factory.mktemp("lora")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES / "bert")
        torch.manual_seed(0)
        __import__("corpus").make_model().save_pretrained(folder / "base")
        del sys.modules["corpus"]
    run(folder, None, JOBS / "lora.py", folder / "base", folder)
    return folder / "base", adapter(folder / "base", folder / "unbroken")


def adapter(base, folder):
    from peft import PeftModel, get_peft_model_state_dict
    from transformers import BertForMaskedLM

    return get_peft_model_state_dict(PeftModel.from_pretrained(BertForMaskedLM.from_pretrained(base), folder))


@slow
@pytest.mark.parametrize("name", ["ddp", "fsdp", "zero3"])
def test_lora_trains_resumes_and_saves_its_adapter(tmp_path, lora_base, name):
    base, expected = lora_base
    assert all(weights.abs().max() > 0.01 for weights in expected.values())
    run(tmp_path, 2, JOBS / "lora.py", base, tmp_path, env=STRATEGIES[name])
    torch.testing.assert_close(adapter(base, tmp_path / "unbroken"), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(adapter(base, tmp_path / "resumed"), expected, atol=1e-4, rtol=0)
