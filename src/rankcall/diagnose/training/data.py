"""`data-duplicated` and `data-not-reshuffled`."""

from collections import defaultdict
from collections.abc import Sequence

from rankcall.diagnose.training.common import HostOf, warning
from rankcall.model import words
from rankcall.model.codes import Code
from rankcall.model.finding import Finding
from rankcall.model.training import Batches, Order, Workers


def shared_batches(samples: Sequence[Batches], host_of: HostOf) -> Finding | None:
    """`samples` are of one data-parallel group. Equal batches alone prove nothing: each rank may use its own slice."""
    by_batches = defaultdict(list)
    for sample in sorted(samples, key=lambda each: each.rank):
        by_batches[sample.batches].append(sample)
    sharing = [same for same in by_batches.values() if len(same) > 1]
    sharing = [same for same in sharing if _have_equal_losses(same) or all(each.whole for each in same)]
    if not sharing:
        return None
    first, proven = sharing[0][0], all(map(_have_equal_losses, sharing))
    sides = words.listing([words.ranks(each.rank for each in same) for same in sharing], 4)
    evidence = [f"The first {first.count} batches, up to step {first.step:,}, were the same on {sides}."]
    evidence.append("So were their losses." if proven else "Each rank gave its whole batch to the model.")
    if first.streams:
        fix = "Split the IterableDataset by rank, or pass the loader to `accelerator.prepare`."
    elif first.split or len(sharing[0]) < len(samples):
        fix = "Give the DistributedSampler each process's global rank (not its local rank), or leave `rank` out."
    else:
        fix = "Give the DataLoader a DistributedSampler, or use the loader that `accelerator.prepare` returns."
    every = [sample for same in sharing for sample in same]
    summary = "Data-parallel ranks train on the same batches."
    ranks = [each.rank for each in every]
    return warning(Code.DATA_DUPLICATED, summary, evidence, fix, host_of, ranks=ranks, lines=every, proven=proven)


def _have_equal_losses(samples: Sequence[Batches]) -> bool:
    return bool(samples[0].losses) and len({each.losses for each in samples}) == 1


def workers_repeat(samples: Sequence[Workers], host_of: HostOf) -> Finding:
    first = samples[0]
    if first.streams:
        fix = "Each worker runs the whole IterableDataset. Split it by `torch.utils.data.get_worker_info()`."
    else:
        fix = "Each worker has a copy of the dataset and of its random generator. Seed that in `worker_init_fn`."
    return warning(
        Code.DATA_DUPLICATED,
        f"A loader's {first.count} workers all make the same batches, so each batch is trained on {first.count} times.",
        [f"By step {first.step:,}, both the first and the second batch had come once from each worker."],
        fix,
        host_of,
        ranks=[each.rank for each in samples],
        lines=samples,
    )


def not_reshuffled(samples: Sequence[Order], host_of: HostOf) -> Finding:
    first = samples[0]
    if first.has_epochs:
        fix = "Call `sampler.set_epoch(epoch)` at the start of each epoch, before the loop over the loader."
    else:
        fix = "Seed torch, or the loader's generator, once before the first epoch and not again for each."
    return warning(
        Code.DATA_NOT_RESHUFFLED,
        "A new epoch goes through the data in the same order as the one before.",
        [f"The {first.sampler} should shuffle, yet the epoch of step {first.step:,} began with the same samples."],
        fix,
        host_of,
        ranks=[each.rank for each in samples],
        lines=samples,
    )
