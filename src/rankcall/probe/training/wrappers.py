"""What DDP, FSDP2, DTensor and DeepSpeed say about an optimizer's parameters: their names, and who has copies."""

from __future__ import annotations

import collections
import sys
import weakref
from typing import Any, Callable, NamedTuple, Sequence

from ..groups import registry
from . import script
from .outbox import stack_of
from .run import Run

MAX_WRAPPERS = 32
# Any other communication hook may leave the gradients unequal on purpose, as that of post-local SGD does.
_AVERAGING_HOOKS = ("ddp_comm_hooks.default_hooks", "ddp_comm_hooks.powerSGD_hook")
# Accelerate and torchtitan fold context and sequence parallelism, whose ranks share batches, into FSDP's mesh.
_SHARING_DIMENSIONS = frozenset(["cp", "sp"])


class Group(NamedTuple):
    """A process group, by name: a reference would keep it alive after the script has destroyed it."""

    name: str
    members: tuple[int, ...]


class Ddp:
    """One DistributedDataParallel. It keeps ids: torch's `swap_tensors` refuses a tensor with a weak reference."""

    def __init__(self, wrapper: Any, reduced: Sequence[Any], group: Group, number: int, loads: int) -> None:
        self.wrapper, self.module = weakref.ref(wrapper), weakref.ref(wrapper.module)
        self.group = group
        self.number = number  # Among the wrappers of its group, so its replicas have the same.
        self.reduced = set(map(id, reduced))
        self.present = set(map(id, wrapper.module.parameters()))
        self.ignored = frozenset(wrapper.parameters_to_ignore)
        self.loads = loads  # How many state dicts had been loaded by then.
        self.stack = stack_of()
        self.forwards = 0  # With gradients enabled.
        self.synced_forwards = 0
        self.synced = True  # Whether the latest ran outside `no_sync`.
        self.on_unsynced: Callable[[], None] | None = None

    def forward(self, synced: bool) -> None:
        self.forwards += 1
        self.synced = synced
        self.synced_forwards += bool(self.synced)
        if not self.synced and self.on_unsynced:
            tell, self.on_unsynced = self.on_unsynced, None
            tell()

    def promises_equal_weights(self) -> bool:
        wrapper = self.wrapper()
        if wrapper is None:  # One that was used and then dropped has handed the model back.
            return not self.forwards
        hooks = [getattr(hook, "__module__", "") or "" for hook, _ in getattr(wrapper, "_comm_hooks", ())]
        # Under `join` the ranks take different numbers of steps. Forward passes of the Python reducer are not seen.
        unusual = wrapper._join_config.enable or getattr(wrapper, "_use_python_reducer", False)
        return not unusual and all(hook.endswith(_AVERAGING_HOOKS) for hook in hooks)


class Placement(NamedTuple):
    """How some parameters are replicated. `kind` is a `Kind` of `rankcall.model.training`."""

    kind: str
    group: Group
    ddp: Ddp | None = None


class Layout(NamedTuple):
    """Of a list of parameters."""

    names: list[str]
    placements: list[Placement | None]  # None where no other rank is known to have a copy.
    data_parallel: tuple[int, ...]  # The ranks that should each have batches of their own; empty if unknown.
    sharded: bool


class Wrappers:
    def __init__(self, torch: Any) -> None:
        self.torch = torch
        self.ddps: dict[int, Ddp] = {}  # By the wrapper's id, oldest first.
        self.counts: collections.Counter[Group] = collections.Counter()

    def wrapping(self, wrapper: Any, reduced: Sequence[Any], loads: int) -> None:
        alive = [(key, ddp) for key, ddp in self.ddps.items() if ddp.module() is not None and key != id(wrapper)]
        group = self._group(wrapper.process_group)
        self.counts[group] += 1
        ddp = Ddp(wrapper, reduced, group, self.counts[group], loads)
        self.ddps = dict([*alive[-MAX_WRAPPERS:], (id(wrapper), ddp)])

    def calls(self, group: Group, parameter: Any) -> int | None:
        """How many collectives this rank has issued in the group. Ranks at the same point of the script agree on it."""
        for process_group, name in list(self.torch.distributed.distributed_c10d._world.pg_names.items()):
            if name == group.name:
                try:
                    return int(process_group._get_backend(parameter.device)._get_sequence_number_for_group())
                except (RuntimeError, AttributeError):  # Only Gloo, NCCL and UCC count.
                    break
        return None

    def fsdp_holds_back(self) -> bool:
        """Whether the script has told FSDP2 not to reduce its gradients."""
        return not all(unit.reduce_grads and unit.all_reduce_grads for _, units in _fsdp_modules() for unit in units)

    def layout(self, run: Run, parameters: Sequence[Any]) -> Layout:
        names, placed = script.global_names(self.torch), {}
        named = self.torch.nn.Module.named_parameters  # A model's own may have another signature, or a filter.
        wanted, engine, fsdp = set(map(id, parameters)), run.engine(), _fsdp_modules()
        dist = self.torch.distributed
        joined = dist.is_initialized() and not registry.foreign
        data_parallel: tuple[int, ...] = ()
        own: Ddp | None = None
        for module, units in fsdp:  # A module is sharded after its children, so the longest names come last.
            found = {id(parameter): name for name, parameter in named(module) if id(parameter) in wanted}
            names.update(found)
            if found and units and joined:
                data_parallel = _ranks_with_own_batches(units[0].mesh_info.mesh)
        if joined:
            replicating = {self._group(group) for group in _fsdp_replica_groups(fsdp)}
            placed = {id(each): self._on_mesh(each, replicating) for each in parameters if _is_dtensor(each)}
        if engine is not None and joined:
            group = self._group(engine.data_parallel_group)
            data_parallel = group.members if getattr(engine, "sequence_parallel_size", 1) == 1 else ()
            # ZeRO gathers the weights at every step, and the 1-bit optimizers let them part.
            plain = not engine.zero_optimization_stage() and "onebit" not in type(run.optimizer()).__module__
            for name, parameter in named(engine.module):
                names[id(parameter)] = name
                is_expert = not getattr(parameter, "allreduce", True)
                placed[id(parameter)] = Placement("deepspeed", group) if plain and not is_expert else None
        for ddp in self.ddps.values():
            module = ddp.module()
            for name, parameter in named(module) if module is not None else ():
                if id(parameter) in wanted and joined:
                    own, names[id(parameter)] = ddp, name
                    placed[id(parameter)] = _under_ddp(ddp, name, parameter)
        if own is not None:
            data_parallel = () if own.ignored else own.group.members  # What DDP ignores may be tensor-parallel.
        rest = self._rest(own, parameters) if joined and not fsdp and engine is None else None
        return Layout(
            [names.get(id(each)) or f"#{index} (shape {list(each.shape)})" for index, each in enumerate(parameters)],
            [placed.get(id(each), rest if type(each) is self.torch.nn.Parameter else None) for each in parameters],
            data_parallel,
            sharded=own is None,
        )

    def _rest(self, own: Ddp | None, parameters: Sequence[Any]) -> Placement | None:
        """Where the parameters stand that no wrapper holds."""
        if not self.ddps:
            return Placement("unwrapped", self._group(self.torch.distributed.group.WORLD))
        if own is None and len(parameters) == 1:  # Such as a table of latent codes for this rank's samples.
            return None
        ddp = own or list(self.ddps.values())[-1]
        return Placement("outside" if own else "apart", ddp.group, ddp)

    def _on_mesh(self, parameter: Any, replicating: set[Group]) -> Placement | None:
        # Tensor-parallel ranks each compute a replicated parameter's gradient, and a GPU's rounding may vary.
        exact = parameter.is_cpu or self.torch.are_deterministic_algorithms_enabled()
        for dimension, placement in enumerate(parameter.placements):
            if placement.is_replicate():
                group = self._group(parameter.device_mesh.get_group(dimension))
                if len(group.members) > 1 and (exact or group in replicating):
                    return Placement("mesh", group)
        return None

    def _group(self, process_group: Any) -> Group:
        world = self.torch.distributed.distributed_c10d._world
        return Group(world.pg_names.get(process_group, ""), tuple(sorted(world.pg_group_ranks.get(process_group, ()))))


def _under_ddp(ddp: Ddp, name: str, parameter: Any) -> Placement | None:
    if name in ddp.ignored or f".{name}" in ddp.ignored:  # DDP spells a parameter of the root module both ways.
        return None
    kind = "wrapped" if id(parameter) in ddp.reduced else "unfrozen" if id(parameter) in ddp.present else "added"
    return Placement(kind, ddp.group, ddp)


def _is_dtensor(tensor: Any) -> bool:
    return type(tensor).__name__ == "DTensor"


def _fsdp_modules() -> list[tuple[Any, list[Any]]]:
    """Each module that `fully_shard` was given, with its groups of parameters."""
    registered = sys.modules.get("torch.distributed._composable_state")
    found = []
    for module in list(registered._module_state_mapping) if registered else ():
        state = module._get_fsdp_state() if hasattr(type(module), "_get_fsdp_state") else None
        if state is not None:
            units = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
            found.append((module, [unit for unit in units if unit is not None]))
    return found


def _fsdp_replica_groups(modules: Sequence[tuple[Any, list[Any]]]) -> set[Any]:
    groups = {getattr(unit.mesh_info, "replicate_process_group", None) for _, units in modules for unit in units}
    return groups - {None}


def _ranks_with_own_batches(mesh: Any) -> tuple[int, ...]:
    if _SHARING_DIMENSIONS.intersection("_".join(mesh.mesh_dim_names or ()).split("_")):
        return ()
    return tuple(sorted(mesh.mesh.flatten().tolist()))
