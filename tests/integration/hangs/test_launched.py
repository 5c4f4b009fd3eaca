"""The watchdog behind the real command, with the real Accelerate, Trainer and DeepSpeed."""

import json
import os
import subprocess
import textwrap
import time

import pytest

CPU = {"OMP_NUM_THREADS": "1", "ACCELERATE_USE_CPU": "true", "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}


def write(folder, source):
    """Writes the script, and returns the numbers of its marked lines."""
    lines = textwrap.dedent(source).splitlines()
    (folder / "train.py").write_text("\n".join(lines) + "\n")
    return {number for number, line in enumerate(lines, 1) if line.endswith("# blame")}


def start(folder, ranks, *flags, **env):
    env = {**os.environ, **CPU, "RANKCALL_RUN_DIR": str(folder / "run"), **env}
    command = ["rankcall", "torchrun", f"--nproc-per-node={ranks}", *flags, "train.py"]
    return subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(launcher, folder, seconds=500):
    """The findings, and the output."""
    try:
        output = launcher.communicate(timeout=seconds)[0]
    finally:
        launcher.kill()
    return json.loads((folder / "run" / "report.json").read_text())["findings"], output


def lines(finding):
    return {place["line"] for place in finding["locations"] if place["file"].endswith("train.py")}


def test_a_hang_is_proven_after_the_ranks_have_moved_for_long_enough_to_be_watched_less_closely(tmp_path):
    source = """
        import time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        for _ in range(100):
            dist.barrier(), time.sleep(0.03)
        if dist.get_rank():
            dist.recv(torch.ones(1), 0)  # blame
        dist.barrier()  # blame
    """
    blamed = write(tmp_path, source)
    [cause, *_], _ = finish(start(tmp_path, 2), tmp_path)
    assert (cause["code"], cause["certainty"], lines(cause)) == ("collective-mismatch", "proven", blamed)


def test_a_rank_stalled_before_prepare_is_named(tmp_path):
    source = """
        import queue, torch, accelerate
        accelerator = accelerate.Accelerator()
        if accelerator.process_index == 1:
            queue.Queue().get()  # blame
        model = accelerator.prepare(torch.nn.Linear(2, 2))  # blame
    """
    blamed = write(tmp_path, source)
    launcher = start(tmp_path, 2, RANKCALL_HANG_TIMEOUT="6")
    (cause, *_), output = finish(launcher, tmp_path)
    assert (launcher.returncode, cause["code"], cause["ranks"], lines(cause)) == (1, "rank-stuck", [1], blamed), output
    assert "`prepare`" in cause["summary"]


def test_looks_and_wrappers_change_nothing_in_a_healthy_job_and_ranks_that_train_alone_are_warned(tmp_path):
    source = """
        import sys, time, accelerate, torch.distributed as dist
        dist.init_process_group("gloo")
        accelerate.Accelerator()
        dist.barrier()
        modules = set(sys.modules)
        time.sleep(3 * dist.get_rank())
        dist.barrier()
        assert set(sys.modules) == modules and "torch._inductor.codecache" not in modules
    """
    write(tmp_path, source)
    launcher = start(tmp_path, 2, ACCELERATE_USE_CPU="false", RANKCALL_NOTICE_AFTER="1")
    findings, output = finish(launcher, tmp_path)
    assert launcher.returncode == 0, output
    assert any(found["code"] == "config-conflict" and "world of one" in found["summary"] for found in findings)


TRAINER = """
        import os, time, torch, transformers
        model = transformers.BertForSequenceClassification(
            transformers.BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
        )
        data = [{"input_ids": torch.ones(4, dtype=torch.long), "labels": 0}] * 96
        settings = transformers.TrainingArguments("out", use_cpu=True, max_steps=3, save_strategy="no", report_to=[])
        trainer = transformers.Trainer(model, settings, train_dataset=data, eval_dataset=data)
"""


@pytest.mark.slow
def test_a_trainer_that_evaluates_on_the_main_rank_only_gets_its_line_and_status_shows_the_phase(tmp_path):
    source = """
        class Pause(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                while state.global_step == 2 and not os.path.exists("seen"):
                    time.sleep(0.1)
        trainer.add_callback(Pause)
        trainer.train()
        if trainer.is_world_process_zero():
            trainer.evaluate()  # blame
        trainer.accelerator.wait_for_everyone()  # blame
    """
    blamed = write(tmp_path, TRAINER + source)
    launcher = start(tmp_path, 3)
    status, table = ["rankcall", "status", str(tmp_path / "run")], ""
    while "training, step 2" not in table and launcher.poll() is None:
        time.sleep(3)
        table = subprocess.run(status, capture_output=True, text=True).stdout
    (tmp_path / "seen").touch()
    (cause, *_), output = finish(launcher, tmp_path)
    assert "training, step 2" in table, output
    assert (cause["code"], cause["ranks"], lines(cause)) == ("collective-mismatch", [0], blamed), output
    assert "rank 0 called `evaluate`" in cause["summary"]


@pytest.mark.slow
def test_a_zero_3_job_that_saves_on_the_main_rank_only_gets_its_line(tmp_path):
    source = """
        import torch, deepspeed
        model = torch.nn.Linear(8, 8)
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
        optimizer = torch.optim.AdamW(model.parameters())
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        for step in range(4):
            engine.backward(engine(torch.ones(1, 8)).sum())
            engine.step()
            if step == 1 and engine.global_rank == 0:
                engine.save_checkpoint("saved")  # blame
    """
    pytest.importorskip("deepspeed")
    blamed = write(tmp_path, source)
    (cause, *_), output = finish(start(tmp_path, 3), tmp_path)
    assert (cause["code"], cause["ranks"]) == ("collective-mismatch", [0]) and lines(cause) >= blamed, output
    assert "`save_checkpoint`" in cause["summary"]


@pytest.mark.slow
@pytest.mark.netns
def test_sixteen_ranks_whose_object_gather_is_out_of_step(hosts):
    """The command line and variables of the founding case, on Gloo."""
    source = """
        import torch, accelerate
        accelerator = accelerate.Accelerator()
        with accelerator.main_process_first():
            pass
        for batch in range(3 if accelerator.process_index == 9 else 2):
            accelerator.gather_for_metrics(["text"] * batch, use_gather_object=True)  # blame
        accelerator.reduce(torch.ones(1))  # blame
    """
    network = hosts(4)
    launchers = []
    for node, host in enumerate(network.hosts):
        blamed = write(host.home, source)
        config = {
            "distributed_type": "MULTI_CPU",
            "use_cpu": True,
            "debug": True,
            "num_machines": 4,
            "num_processes": 16,
        }
        config |= {"machine_rank": node, "main_process_ip": network.hosts[0].address, "main_process_port": 5000}
        (host.home / "config.yaml").write_text(json.dumps(config))
        env = {"NCCL_TIMEOUT": "1800", "NCCL_BLOCKING_WAIT": "1", "NCCL_ASYNC_ERROR_HANDLING": "1"}
        command = ["rankcall", "accelerate", "launch", "-m", "--config_file", "config.yaml", "train"]
        launchers.append(host.start(command, "log", {**env, "RANKCALL_RUN_DIR": str(host.home / "run")}))
    for launcher, host in zip(launchers, network.hosts, strict=True):
        assert launcher.wait(550) == 1
        cause = json.loads((host.home / "run" / "report.json").read_text())["findings"][0]
        assert (cause["code"], cause["ranks"], cause["nodes"]) == ("collective-mismatch", [9], ["node2"]), cause
        assert lines(cause) == blamed


NCCL = """
        import os, sys, time, torch, torch.distributed as dist
        rank = int(os.environ["RANK"])
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl")
        ones = torch.ones(4, device="cuda")
        dist.all_reduce(ones)
        torch.cuda.synchronize()
"""


def on_gpus(folder, ranks, source):
    import torch

    if torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    blamed = write(folder, NCCL + source)
    launcher = start(folder, ranks, RANKCALL_NOTICE_AFTER="1")
    return launcher, blamed, *finish(launcher, folder, 120)


@pytest.mark.gpu
def test_on_nccl_looks_at_a_slow_kernel_and_a_graph_capture_harm_nothing(tmp_path):
    source = """
        torch.cuda._sleep(6 * 10**9)
        dist.all_reduce(ones)
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            dist.all_reduce(ones)
            time.sleep(3)
        graph.replay()
        assert ones.tolist() == [1] * 4
    """
    launcher, _, findings, output = on_gpus(tmp_path, 1, source)
    assert launcher.returncode == 0, output
    assert {finding["code"] for finding in findings} & {"watch-degraded", "collective-mismatch"} == set()
