"""The soak's healthy jobs, for two ranks. In each, the rank SOAK_RANK may lag for SOAK_PAUSE seconds."""

import atexit
import contextlib
import datetime
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable

import healthy
import torch
import torch.distributed as dist
from common import LAB, RANK, WORLD, main, network, train
from torch.nn.parallel import DistributedDataParallel as Model

PAUSE = float(os.environ["SOAK_PAUSE"])
LAGGARD = int(os.environ["SOAK_RANK"])
LONG = 90  # Seconds. Enough for job-slowed to learn a pace and speak, and for job-stalled to speak.
TRICKLE = f"import os, time\nfor _ in range({LONG * 4}): os.write(1, bytes(4096)), time.sleep(0.25)"
PREPARE = f"import time\nend = time.time() + {LONG}\nwhile time.time() < end: sum(range(400_000)), time.sleep(0.1)"


class Samples(torch.utils.data.Dataset):
    """One sample of the lagging rank is slow to fetch, as from a cold network disk."""

    def __len__(self) -> int:
        return 32

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        time.sleep(PAUSE if (RANK, index) == (LAGGARD, 17) else 0)
        return {"inputs": torch.randn(64, generator=torch.Generator().manual_seed(WORLD * index + RANK))}


class Regression(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.network = network()

    def forward(self, inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": self.network(inputs).square().mean()}


def ddp(model: Model) -> None:
    train(model, 40)


late_node = slow_start = ddp


def long_save(model: Model) -> None:
    until = time.monotonic() + PAUSE
    while RANK == LAGGARD and time.monotonic() < until:
        with open("checkpoint.pt", "wb") as file:
            torch.save(model.state_dict(), file)
            os.fsync(file)
        time.sleep(0.2)
    dist.barrier()
    train(model, 5)


def pdb(model: Model) -> None:
    """The soak types `continue` at the launcher's standard input."""
    if RANK == LAGGARD:
        breakpoint()
    train(model, 5)


def producer_thread(model: Model) -> None:
    """Both main threads receive, and the first message comes from a thread that has not communicated before."""
    if RANK == LAGGARD:
        threading.Timer(PAUSE, dist.send, [torch.ones(1), 1 - RANK]).start()
    dist.recv(torch.ones(1), 1 - RANK)
    if RANK != LAGGARD:
        dist.send(torch.ones(1), 1 - RANK)
    train(model, 5)


def listener_thread(model: Model) -> None:
    """A thread listens to the other rank, which ends while the main thread still saves."""
    side = dist.new_group()

    def listen() -> None:
        with contextlib.suppress(RuntimeError):
            dist.recv(torch.ones(1), 1 - RANK, group=side)

    if RANK == LAGGARD:
        threading.Thread(target=listen).start()
        atexit.register(time.sleep, PAUSE)
    train(model, 5)


def caught_timeout(model: Model) -> None:
    """One rank skips a call, and the other goes on after its short timeout."""
    group = dist.new_group(timeout=datetime.timedelta(seconds=PAUSE + 10))
    with contextlib.suppress(RuntimeError):
        if RANK != LAGGARD:
            dist.all_reduce(torch.ones(1), group=group)
    dist.barrier()
    train(model, 5)


def hook_exits_zero(model: Model) -> None:
    """The script ends in an exception, which its hook turns into a success: see the last lines of this file."""
    earlier = sys.excepthook
    sys.excepthook = lambda *error: (earlier(*error), sys.exit(0))
    train(model, 5)


def in_phases(model: Model, step: Callable[[], object]) -> None:
    """A slow warm-up, and then steps with an evaluation and a save after every twentieth."""
    began, number, is_over = time.monotonic(), 0, torch.zeros(())
    while not is_over:
        for _ in range(20):
            number += 1
            time.sleep(0.2 + 1 / number)
            step()
        for _ in range(5):
            time.sleep(0.5)
            dist.all_reduce(torch.ones(1))
        if RANK == LAGGARD:
            torch.save(model.state_dict(), "checkpoint.pt")
            time.sleep(2)
        dist.broadcast(is_over.fill_(time.monotonic() - began > LONG), 0)


def evaluates_and_saves(model: Model) -> None:
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    in_phases(
        model, lambda: (model(torch.randn(8, 64)).square().mean().backward(), optimizer.step(), model.zero_grad())
    )


def evaluates_without_optimizer(model: Model) -> None:
    in_phases(model, lambda: train(model, 1))


def all_download(model: Model) -> None:
    """Every rank waits in `recv` for a slow server, which is no child of its own."""
    ours, theirs = socket.socketpair()
    subprocess.run(["setsid", "--fork", sys.executable, "-S", "-c", TRICKLE], stdout=theirs, check=True)
    theirs.close()
    while ours.recv(1 << 16):
        pass
    train(model, 5)


def all_wait_for_children(model: Model) -> None:
    subprocess.run([sys.executable, "-S", "-c", PREPARE], check=True)
    train(model, 5)


def loads(model: Model, start_method: str, workers: int) -> None:
    for batch in torch.utils.data.DataLoader(Samples(), 4, num_workers=workers, multiprocessing_context=start_method):
        model(batch["inputs"]).square().mean().backward()


def fork_loader(model: Model) -> None:
    loads(model, "fork", workers=2)


def spawn_loader(model: Model) -> None:
    loads(model, "spawn", workers=1)


def fsdp2(model: Model) -> None:
    from torch.distributed import checkpoint, device_mesh, fsdp

    sharded, mesh = network(), device_mesh.init_device_mesh("cpu", (WORLD,))
    for unit in (sharded[0], sharded):
        fsdp.fully_shard(unit, mesh=mesh)
    for batch in torch.utils.data.DataLoader(Samples(), 4):
        sharded(batch["inputs"]).square().mean().backward()
    checkpoint.save(sharded.state_dict(), checkpoint_id=LAB / "checkpoint")


def torch_compile(model: Model) -> None:
    compiled = torch.compile(Model(Regression()))  # Dynamo would skip a model made of torch's own modules alone.
    for _ in range(10):
        compiled(torch.randn(8, 64))["loss"].backward()
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]


def trainer(model: Model) -> None:
    from transformers import Trainer, TrainingArguments

    settings = TrainingArguments(
        str(LAB / "checkpoint"), per_device_train_batch_size=4, save_steps=5, use_cpu=True, report_to="none"
    )
    assert settings.world_size == WORLD
    Trainer(model=Regression(), args=settings, train_dataset=Samples()).train()


def deepspeed(model: Model) -> None:
    import deepspeed

    module = Regression()
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000}}
    engine = deepspeed.initialize(model=module, optimizer=torch.optim.AdamW(module.parameters()), config=config)[0]
    for batch in torch.utils.data.DataLoader(Samples(), 4):
        engine.backward(engine(**batch)["loss"])
        engine.step()
    engine.save_checkpoint(LAB / "checkpoint")


def look_alike(model: Model) -> None:
    getattr(healthy, os.environ["SOAK_KIND"])()


if __name__ == "__main__":
    time.sleep(PAUSE if (RANK, os.environ["SOAK_KIND"]) == (LAGGARD, "slow_start") else 0)
    main({os.environ["SOAK_KIND"]: look_alike, **globals()})
    if os.environ["SOAK_KIND"] == "hook_exits_zero":
        time.sleep(PAUSE if RANK == LAGGARD else 0)
        raise StopIteration
