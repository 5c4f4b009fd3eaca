"""A loader that only rank 0 reads. It sends each rank its batch."""

from collections.abc import Callable, Iterator
from itertools import cycle, islice
from typing import Any

import torch
import torch.distributed as dist

from rankcall.train import seeds
from rankcall.train.annotate import announce
from rankcall.train.data.loader import DataLoaderShard, Step
from rankcall.train.data.position import Position
from rankcall.train.nested import concatenate, count_rows, find_batch_size, leaves, map_tensors, slice_tensors
from rankcall.train.state import PartialState

_CANNOT_JOIN = (TypeError, ValueError, RuntimeError, LookupError)


class DataLoaderDispatcher(DataLoaderShard):
    """Each step takes one batch for each rank or, with `split_batches`, one batch for all."""

    def __init__(
        self,
        dataset: Any,
        split_batches: bool = False,
        skip_batches: int = 0,
        use_stateful_dataloader: bool = False,
        _drop_last: bool = False,
        _non_blocking: bool = False,
        slice_fn: Callable[..., Any] | None = None,
        torch_device_mesh: Any = None,
        iteration: int = 0,
        **arguments: Any,
    ) -> None:
        state = PartialState()
        options: dict[str, Any] = {"skip_batches": skip_batches, "use_stateful_dataloader": use_stateful_dataloader}
        options |= {"_drop_last": _drop_last, "_non_blocking": _non_blocking, "torch_device_mesh": torch_device_mesh}
        super().__init__(dataset, state.device, iteration=iteration, **(options | arguments))
        self.ranks = state.data_parallel_size
        self.split_batches = split_batches
        self.reads_per_step = 1 if split_batches else self.ranks
        self.slice_fn = slice_fn

    def _steps_per_epoch(self) -> int:
        rounds, left = divmod(super()._steps_per_epoch(), self.reads_per_step)
        return rounds + (left > 0 and not self._drop_last)

    def _group(self, batches: Iterator[Any]) -> Iterator[Any]:
        while group := list(islice(batches, self.reads_per_step)):
            if len(group) == self.reads_per_step or not self._drop_last:
                yield group

    def _steps(self, mark: Position, saved: Position | None) -> Iterator[Step]:
        if PartialState().is_main_process:
            rounds = self._deal(mark, saved)
        else:
            rounds = iter(())
            if saved is None:
                self._draw_as_if_opened(mark)
        while (step := self._hand_out(rounds)) is not None:
            yield step
            if step[1]:
                return

    def _draw_as_if_opened(self, mark: Position) -> None:
        """Under Accelerate every rank opens the loader, which moves the random state that its dropout then uses."""
        if not mark.workers_seeded:
            seeds.draw_seed()
        if self.num_workers:  # They are given work at once, so the sampler shuffles.
            next(iter(self._index_sampler), None)

    def _hand_out(self, rounds: Iterator[list[Step]]) -> Step | None:
        try:
            steps = next(rounds, None)
        except Exception as error:
            # The others would wait for a batch that never comes.
            self._scatter([f"{type(error).__name__}: {error}"] * self.ranks)
            raise
        step: Step | str | None = self._scatter(steps or [None] * self.ranks)
        if isinstance(step, str):
            raise RuntimeError(f"Rank 0 reads the data for all ranks, and it failed with {step}")
        return step

    def _scatter(self, messages: list[Any]) -> Any:
        state = PartialState()
        if not state.use_distributed:
            return messages[0]
        received, messages = [None], [message for message in messages for _ in range(state.ranks_per_batch)]
        with announce("next(dataloader)"):
            dist.scatter_object_list(received, messages if dist.get_rank() == 0 else None)
        return received[0]

    def _deal(self, mark: Position, saved: Position | None) -> Iterator[list[Step]]:
        mark.spare_rows = saved.spare_rows if saved else None
        for batches, last in self._read_ahead(mark, saved):
            if mark.spare_rows is None:
                mark.spare_rows = self._first_rows(batches)
            sizes = [count_rows(batch) for batch in batches]
            rows = sum(size or 0 for size in sizes)
            if len(batches) != self.ranks or len(set(sizes)) > 1 or self.slice_fn:
                batches = self._share_evenly(batches, mark.spare_rows)
            if PartialState().use_distributed:
                batches = [map_tensors(_detached_copy, batch) for batch in batches]
            yield [(batch, last, rows if last or rows % self.ranks else -1) for batch in batches]

    def _cut(self, batch: Any, start: int, size: int, rank: int) -> Any:
        cut = self.slice_fn or slice_tensors
        return cut(batch, slice(start, start + size), process_index=rank, num_processes=self.ranks)

    def _first_rows(self, batches: list[Any]) -> list[torch.Tensor]:
        """As many rows as a short round can lack, as plain tensors that a checkpoint can hold."""
        try:
            rows = self._cut(concatenate(batches), 0, self.ranks, 0)
        except _CANNOT_JOIN:  # That matters only if a short round comes.
            return []
        return [_detached_copy(leaf) for leaf in leaves(rows) if isinstance(leaf, torch.Tensor)]

    def _share_evenly(self, batches: list[Any], spare_rows: list[torch.Tensor]) -> list[Any]:
        """Join the batches, fill up from the epoch's first rows, and cut one equal part for each rank."""
        spare = cycle(spare_rows)
        try:
            joined = concatenate(batches)
            size = -(-find_batch_size(joined) // self.ranks)
            while find_batch_size(joined) < size * self.ranks:
                joined = map_tensors(lambda rows: torch.cat([rows, next(spare, rows).to(rows.device)]), joined)
        except _CANNOT_JOIN as error:
            raise RuntimeError(
                f"These batches must be joined to be shared evenly, and cannot be: {error} Use tensors that differ "
                "only in their first dimension, or set drop_last=True, or set dispatch_batches=False."
            ) from error
        return [self._cut(joined, rank * size, size, rank) for rank in range(self.ranks)]


def _detached_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A pickled tensor takes its whole storage along, and would come back on rank 0's device."""
    return tensor.detach().to("cpu", copy=True)
