"""How a model and its gradients are spread over the ranks. `base.Strategy` is the interface, and one process."""

from rankcall.train.precision import Precision
from rankcall.train.settings.handlers import Handlers
from rankcall.train.settings.options import ProjectConfiguration
from rankcall.train.state import AcceleratorState
from rankcall.train.strategies.base import Strategy
from rankcall.train.strategies.ddp import DDPStrategy


def choose_strategy(
    state: AcceleratorState, precision: Precision, handlers: Handlers, project: ProjectConfiguration
) -> Strategy:
    """FSDP and DeepSpeed take seconds to import, so only a job that uses one pays for it."""
    if state.deepspeed_plugin:
        from rankcall.train.strategies.deepspeed import DeepSpeedStrategy

        return DeepSpeedStrategy(state, precision, state.deepspeed_plugin, project.save_on_each_node)
    if state.fsdp_plugin:
        from rankcall.train.strategies.fsdp import FSDPStrategy

        return FSDPStrategy(state, precision)
    if state.parallelism_config and state.parallelism_config.tp_enabled:
        from rankcall.train.strategies.sharded import TensorParallelStrategy

        return TensorParallelStrategy(state, precision)
    return DDPStrategy(state, precision, handlers) if state.use_distributed else Strategy(state, precision)
