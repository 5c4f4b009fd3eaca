import json
import os

import pytest

from rankcall.cli.main import main


@pytest.mark.parametrize(
    "launcher",
    [
        "torchrun --nproc_per_node 2",
        "accelerate launch --cpu --num_processes 2",
        "accelerate-launch --cpu --num_processes 2",
    ],
)
def test_launcher_that_a_tool_calls_is_rankcall_and_its_cause_comes_last(bench, launcher):
    bench.script("hold() if RANK == 0 else {}['labels']")
    tool = bench.folder / "tool"
    tool.write_text(f"#!/bin/sh\n{launcher} job.py\necho 'the tool complains' >&2\nexit 6\n")
    tool.chmod(0o755)
    (bench.folder / "msgspec.py").write_text("raise SystemExit")  # The user's files must not shadow ours.
    run = bench.start("./tool")
    assert run.fails("rank-crashed", 6)["ranks"] == [1]
    assert "ChildFailedError" not in run.stderr
    assert "no rank was ever watched" not in run.stderr


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("srun -N 2 torchrun --nnodes 2 train.py", "srun -N 2 rankcall torchrun --nnodes 2 train.py"),
        ("uv run accelerate launch train.py deepspeed", "uv run rankcall accelerate launch train.py deepspeed"),
        ("conda run -n deepspeed deepspeed train.py", "conda run -n deepspeed rankcall deepspeed train.py"),
        ("docker run image axolotl train c.yml", "docker run image rankcall axolotl train c.yml"),
        ("apptainer exec a.sif /opt/bin/torchrun t.py", "apptainer exec a.sif rankcall torchrun t.py"),
        ("mpirun -n 4 python -u train.py", "mpirun -n 4 rankcall launch train.py"),
        ("train.py --lr 1", "rankcall launch train.py --lr 1"),
        ("lanch train.py", "rankcall launch"),
    ],
)
def test_misplaced_rankcall_prints_the_command_that_was_meant(capsys, typed, meant):
    assert main(typed.split()) == 2
    assert meant in capsys.readouterr().err


@pytest.mark.slow
def test_other_subcommands_go_to_the_real_accelerate(bench):
    run = bench.start("accelerate merge-weights --help")
    assert (run.wait(), "checkpoint_directory" in run.stdout) == (0, True)


TINY_MODEL = """
import tokenizers, transformers
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate("<e> ? a b c".split())}, "?"))
words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<e>", pad_token="<e>").save_pretrained("model")
config = transformers.LlamaConfig(
    vocab_size=5, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
)
transformers.LlamaForCausalLM(config).save_pretrained("model")
"""


@pytest.mark.slow
def test_trl_trains_under_the_watchdog(bench):
    bench.script(TINY_MODEL)
    bench.start("torchrun job.py").succeeds()
    os.mkdir(bench.folder / "data")
    (bench.folder / "data" / "train.jsonl").write_text((json.dumps({"text": "a b c a b"}) + "\n") * 32)
    flags = "--model_name_or_path model --dataset_name data --output_dir out --max_steps 3 --report_to none"
    flags += f" --use_cpu --bf16 false --multi_gpu --num_processes 2 --main_process_port {bench.port}"
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HOME": str(bench.folder / "cache")}
    run = bench.start(f"trl sft {flags}", offline)
    assert run.process.wait(400) == 0, run.stderr
    assert "no rank was ever watched" not in run.succeeds().stderr
    assert (bench.folder / "out" / "model.safetensors").exists()
