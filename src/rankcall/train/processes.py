"""What a rank can ask and do about its place among the others. The states and the `Accelerator` all have it."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from rankcall.train.annotate import announce, is_watched
from rankcall.train.group import is_joined

Function = Callable[..., Any]


class Processes:
    """A base class. The subclass supplies the five attributes below."""

    if TYPE_CHECKING:
        # Declared as Any, so that a subclass may hold each as a value or forward it.
        num_processes: Any
        process_index: Any
        local_process_index: Any
        backend: Any
        device: Any

    @property
    def use_distributed(self) -> bool:
        return bool(self.num_processes > 1)

    @property
    def is_main_process(self) -> bool:
        return bool(self.process_index == 0)

    @property
    def is_local_main_process(self) -> bool:
        return bool(self.local_process_index == 0)

    @property
    def is_last_process(self) -> bool:
        return bool(self.process_index == self.num_processes - 1)

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Print once on each node."""
        if self.is_local_main_process:
            print(*args, **kwargs)

    def wait_for_everyone(self) -> None:
        """Block until every rank has called this."""
        self._barrier("wait_for_everyone")

    def _barrier(self, call: str) -> None:
        if self.use_distributed:
            with announce(call):
                # Before its first collective NCCL has to guess the rank's GPU, unless it is told.
                dist.barrier(device_ids=[self.device.index] if "nccl" in self.backend else None)

    def destroy_process_group(self, group: Any = None) -> None:
        if is_joined():
            if not is_watched():  # The launcher's probe makes this pause too.
                time.sleep(0.1)  # Gloo's threads may yet need the GIL, and DDP's reducer holds it while it joins them.
            dist.destroy_process_group(group)

    def main_process_first(self) -> AbstractContextManager[None]:
        """The other ranks enter the block once rank 0 has left it."""
        return self._first(self.is_main_process, "main_process_first")

    def local_main_process_first(self) -> AbstractContextManager[None]:
        """The other ranks enter the block once the first rank of every node has left it."""
        return self._first(self.is_local_main_process, "local_main_process_first")

    @contextmanager
    def _first(self, leads: bool, call: str) -> Iterator[None]:
        if not leads:
            self._barrier(call)
        yield
        if leads:
            self._barrier(call)

    def on_main_process(self, function: Function) -> Function:
        """Decorate a function so that it runs on rank 0 and does nothing elsewhere."""
        return self._only_if(self.is_main_process, function)

    def on_local_main_process(self, function: Function) -> Function:
        return self._only_if(self.is_local_main_process, function)

    def on_last_process(self, function: Function) -> Function:
        return self._only_if(self.is_last_process, function)

    def on_process(self, function: Function | None = None, process_index: int | None = None) -> Function:
        if function is None:
            return partial(self.on_process, process_index=process_index)
        return self._only_if(self.process_index == process_index, function)

    def on_local_process(self, function: Function | None = None, local_process_index: int | None = None) -> Function:
        if function is None:
            return partial(self.on_local_process, local_process_index=local_process_index)
        return self._only_if(self.local_process_index == local_process_index, function)

    def _only_if(self, chosen: bool, function: Function) -> Function:
        return function if chosen or not self.use_distributed else wraps(function)(lambda *args, **kwargs: None)

    @contextmanager
    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Iterator[Any]:
        """This rank's run of a sequence, tensor or data set, or of each value of a dictionary.

        Earlier ranks get the extra items. `apply_padding` repeats the last item until all shares are equally long.
        """
        yield self._share(inputs, apply_padding) if self.use_distributed else inputs

    def _share(self, inputs: Any, pad: bool) -> Any:
        if isinstance(inputs, Mapping):
            lengths = {key: len(value) for key, value in inputs.items() if not isinstance(value, Mapping)}
            if len(set(lengths.values())) > 1:
                raise ValueError(f"split_between_processes needs values of one length, and got {lengths}.")
            kind: Any = type(inputs)
            return kind({key: self._share(value, pad) for key, value in inputs.items()})
        size, extra = divmod(len(inputs), self.num_processes)
        start = self.process_index * size + min(self.process_index, extra)
        chosen = list(range(start, start + size + (self.process_index < extra)))
        if pad and extra and self.process_index >= extra:
            chosen.append(len(inputs) - 1)
        if isinstance(inputs, torch.Tensor):
            return inputs[chosen].to(self.device) if pad else inputs[chosen]
        if hasattr(inputs, "select"):  # datasets.Dataset
            return inputs.select(chosen)
        if hasattr(inputs, "take"):  # NumPy and pandas
            return inputs.take(chosen, axis=0)
        share = [inputs[index] for index in chosen]
        return tuple(share) if isinstance(inputs, tuple) else share
