"""Every rank holds the whole model, and gradients are averaged."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from rankcall.train import environment, models
from rankcall.train.annotate import is_watched
from rankcall.train.errors import ModelMismatchError, warn
from rankcall.train.forwarding import Forwarded
from rankcall.train.group import from_all_ranks
from rankcall.train.precision import Precision
from rankcall.train.settings.enums import DDPCommunicationHookType
from rankcall.train.settings.handlers import Handlers
from rankcall.train.settings.options import DistributedDataParallelKwargs
from rankcall.train.state import AcceleratorState
from rankcall.train.strategies.base import Strategy


class DDPStrategy(Strategy):
    """torch's DistributedDataParallel."""

    options = Forwarded[DistributedDataParallelKwargs]("handlers", "ddp")

    def __init__(self, state: AcceleratorState, precision: Precision, handlers: Handlers) -> None:
        super().__init__(state, precision)
        self.handlers = handlers

    def distribute(self, model: nn.Module) -> nn.Module:
        if _find_ddp(model) or not any(parameter.requires_grad for parameter in model.parameters()):
            return model  # DDP refuses a frozen model, which has no gradients to exchange anyway.
        spread = models.spans_devices(model)
        if spread and not environment.parse_flag_from_env("ACCELERATE_BYPASS_DEVICE_MAP"):
            raise ValueError(
                "This model was spread over several devices by device_map, and every rank would use them all. "
                "Load it with device_map={'': accelerator.device}, or run one process."
            )
        _compare_across_ranks(model)
        device = self.state.device
        device_ids = None if spread or device.type == "cpu" else [device]
        wrapped = DistributedDataParallel(model, device_ids=device_ids, **self.options.to_kwargs())
        self._compress_gradients(wrapped)
        return wrapped

    def _compress_gradients(self, model: DistributedDataParallel) -> None:
        name, wrapper = (DDPCommunicationHookType(kind) for kind in (self.options.comm_hook, self.options.comm_wrapper))
        if name == wrapper == "no":
            return
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

        hooks: dict[str, Any] = {
            "no": default_hooks.allreduce_hook,
            "fp16": default_hooks.fp16_compress_hook,
            "bf16": default_hooks.bf16_compress_hook,
            "power_sgd": powerSGD_hook.powerSGD_hook,
            "batched_power_sgd": powerSGD_hook.batched_powerSGD_hook,
        }
        wrappers: dict[str, Any] = {
            "no": lambda hook: hook,
            "fp16": default_hooks.fp16_compress_wrapper,
            "bf16": default_hooks.bf16_compress_wrapper,
        }
        if wrapper not in wrappers:
            raise ValueError(f"comm_wrapper is {wrapper}. Choose one of: {', '.join(wrappers)}.")
        state = powerSGD_hook.PowerSGDState(None, **self.options.comm_state_option) if "power_sgd" in name else None
        model.register_comm_hook(state, wrappers[wrapper](hooks[name]))

    def no_sync(self, model: nn.Module) -> AbstractContextManager[Any]:
        ddp = _find_ddp(model)
        return nullcontext() if ddp is None else ddp.no_sync()

    @contextmanager
    def join(self, joinables: Sequence[Any]) -> Iterator[None]:
        with Join(list(joinables)):
            yield
        Join(list(joinables), enable=False)  # Or DDP would go on announcing each forward pass to the other ranks.


def _compare_across_ranks(model: nn.Module) -> None:
    try:
        models.check_same_on_all_ranks(model)
    except ModelMismatchError as error:
        # DDP is about to refuse unequal trainable shapes, and from that the watchdog works out which rank differs.
        shapes = tuple(parameter.shape for parameter in model.parameters() if parameter.requires_grad)
        if len(set(from_all_ranks(shapes))) == 1 or not all(from_all_ranks(is_watched())):
            raise
        warn(str(error))


def _find_ddp(model: Any) -> DistributedDataParallel | None:
    if not isinstance(model, DistributedDataParallel) and models.is_compiled_module(model):
        model = model._orig_mod
    return model if isinstance(model, DistributedDataParallel) else None


@contextmanager
def trigger_sync_in_backward(model: nn.Module) -> Iterator[None]:
    """Make the backward pass in this block exchange gradients, although its forward pass ran under `no_sync`."""
    ddp = _find_ddp(model)
    if ddp is not None:
        ddp.reducer.prepare_for_backward([])  # What DDP's forward pass does when it expects an exchange.
    yield
