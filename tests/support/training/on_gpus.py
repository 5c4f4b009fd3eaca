"""Jobs for the training checks on a GPU. Each rank writes what its job returns to LAB_DIR."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

sys.path.insert(0, str(Path(__file__).parents[2] / "gpu" / "jobs"))

from common import CYCLES, GPU, LAB, RANK, WORLD, join, network

CUDA = GPU.type == "cuda"


def batches(count, split=True):
    data = TensorDataset(torch.randn(count * 8 * WORLD, 64, generator=torch.Generator().manual_seed(1)))
    loader = DataLoader(data, 8, sampler=DistributedSampler(data) if split else None, pin_memory=CUDA)
    return (batch.to(GPU, non_blocking=True) for (batch,) in loader)


def update(model, optimizer, batch):
    model(batch).float().square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.01)


def outcome(model):
    state = torch.cuda.get_rng_state() if CUDA else torch.get_rng_state()
    return [[parameter.double().sum().item() for parameter in model.parameters()], state.tolist()[:64]]


def never_waits():
    """Any call that waits for the GPU raises. In a check, that would end the check with a note."""
    model = DistributedDataParallel(network())
    for batch in batches(12):  # DDP itself waits in its first iterations.
        model(batch).sum().backward()
    model.zero_grad()
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01, fused=True), torch.amp.GradScaler(GPU.type, 2.0)
    scaler.scale(torch.ones((), device=GPU))
    if CUDA:
        torch.cuda.set_sync_debug_mode("error")
    for step, batch in enumerate(batches(130), 1):
        if step <= 40:
            scaler.scale(model(batch).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        else:
            update(model, optimizer, batch * (torch.nan if (RANK, step) == (WORLD - 1, 100) else 1))
    if CUDA:
        torch.cuda.set_sync_debug_mode("default")


def runs_ahead():
    """Whether five sampled steps are queued while the GPU is still busy with what came before them."""
    model, batch = network(), torch.ones(8, 64, device=GPU)
    optimizer = sgd(model)
    for _ in range(5):  # CUDA loads each kernel at its first use, and may wait as it does.
        update(model, optimizer, batch)
    torch.cuda.synchronize()
    torch.cuda._sleep(10 * CYCLES)
    busy = torch.cuda.current_stream().record_event()
    for _ in range(5):
        update(model, optimizer, batch)
    return not busy.query()


def captured():
    """A whole step in a graph. It is captured at a step that would be sampled, and eager steps follow."""
    model, static = network(), torch.zeros(8, 64, device=GPU)
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in batches(3):
            update(model, optimizer, batch)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        model(static).square().mean().backward()
        optimizer.step()
    for batch in batches(40):
        static.copy_(batch)
        graph.replay()
    optimizer.zero_grad()
    for batch in batches(10):
        update(model, optimizer, batch)
    return outcome(model)


def compiled():
    """With CUDA graphs of the compiler's own, and then with a compiled optimizer."""
    model = network()
    options = {"mode": "reduce-overhead"} if CUDA else {"backend": "aot_eager"}
    loss_of, optimizer = torch.compile(lambda batch: model(batch).square().mean(), **options), sgd(model)
    steps = [optimizer.step, torch.compile(optimizer.step, backend="aot_eager")]
    for turn, batch in enumerate(batches(80)):
        loss_of(batch).backward()
        steps[turn // 40]()
        optimizer.zero_grad()
    counters = torch._dynamo.utils.counters
    breaks, skips = sum(counters["graph_break"].values()), counters["inductor"]["cudagraph_skips"]
    return [outcome(model), counters["stats"]["unique_graphs"], breaks, skips]


def healthy():
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        model = DistributedDataParallel(network().to(dtype), gradient_as_bucket_view=True)
        optimizer = sgd(model)
        for batch in batches(100):
            update(model, optimizer, batch.to(dtype))
    return outcome(model)


def never_synced():
    model = DistributedDataParallel(network())
    optimizer = sgd(model)
    with model.no_sync():
        for batch in batches(70):
            update(model, optimizer, batch)


def same_batches():
    model = DistributedDataParallel(network())
    optimizer = sgd(model)
    for batch in batches(10, split=False):
        update(model, optimizer, batch)


if __name__ == "__main__":
    join([])
    torch.manual_seed(0)
    (LAB / f"rank{RANK}.json").write_text(json.dumps(globals()[sys.argv[1]]()))
    dist.destroy_process_group()
