import json
import os
import subprocess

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


STARTS_ITS_OWN_RANKS = """
    import subprocess, torch, torch.distributed as dist
    rank = int(os.environ.get("LOCAL_RANK", 0))
    if rank == 0:
        subprocess.Popen([sys.executable, *sys.argv], env={**os.environ, "LOCAL_RANK": "1"})
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    try:
        if rank == 0:
            dist.all_gather([torch.empty(1), torch.empty(1)], torch.ones(1))
        dist.barrier()
    finally:
        os._exit(1)  # Without a traceback, should the other rank be ended first.
"""


@pytest.mark.fires("collective-mismatch")
def test_hang_in_a_script_that_starts_its_own_ranks_is_printed_once_and_exits_1(bench):
    bench.script(STARTS_ITS_OWN_RANKS)
    run = bench.start("python job.py", stderr=subprocess.PIPE, text=True)
    printed = run.process.communicate(timeout=120)[1]
    assert (run.wait(), run.report["exit_status"]) == (1, 1)
    assert printed.endswith("rankcall explain collective-mismatch\n")
    assert printed.count("error[collective-mismatch]") == 1, printed


@pytest.mark.parametrize(("afterwards", "times"), [("exit 1", 1), ("echo more >&2; exit 1", 2)])
def test_cause_under_a_tool_is_repeated_only_if_other_output_has_followed(bench, afterwards, times):
    bench.script("raise KeyError('labels')")
    run = bench.start(f"sh -c 'torchrun --standalone job.py; {afterwards}'")
    run.fails("rank-crashed")
    assert run.stderr.count("error[rank-crashed]") == times
