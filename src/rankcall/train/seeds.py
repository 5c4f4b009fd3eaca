"""Random number generators: seeding them, making the ranks agree, and keeping their states."""

import random
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from rankcall.train.annotate import announce
from rankcall.train.collectives import broadcast
from rankcall.train.state import PartialState

# The generators of the host, under the keys that Accelerate's checkpoints use.
HOST_GENERATORS: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    "random_state": (random.getstate, random.setstate),
    "numpy_random_seed": (lambda: np.random.get_state(), lambda state: np.random.set_state(state)),
    "torch_manual_seed": (torch.get_rng_state, torch.set_rng_state),
}


def set_seed(seed: int, device_specific: bool = False, deterministic: bool = False) -> None:
    """Seed Python, NumPy and torch on every device. `device_specific` adds the rank to the seed.

    Ranks that work on one batch still get one seed, or their dropout would differ.
    """
    if device_specific:
        seed += PartialState().data_parallel_index
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    if deterministic:
        torch.use_deterministic_algorithms(True)


def draw_seed() -> int:
    """One number from torch's global generator, drawn as a DataLoader draws its seeds."""
    return int(torch.empty((), dtype=torch.int64).random_().item())


def host_states(names: Iterable[str] = HOST_GENERATORS) -> dict[str, Any]:
    return {name: HOST_GENERATORS[name][0]() for name in names}


def restore_host_states(states: Mapping[str, Any]) -> None:
    for name in states.keys() & HOST_GENERATORS.keys():
        HOST_GENERATORS[name][1](states[name])


def used_since(states: Mapping[str, Any]) -> list[str]:
    """The host generators that have moved on from `states`."""

    def same(before: Any, now: Any) -> bool:
        return torch.equal(before, now) if torch.is_tensor(now) else all(map(np.array_equal, before, now))

    return [name for name, now in host_states(states).items() if not same(states[name], now)]


def without(states: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    """Leave some host generators out. The devices' go with torch's, since `torch.manual_seed` seeds them all."""
    devices = [name for name in states if name.startswith("torch_")] if "torch_manual_seed" in names else []
    return {name: state for name, state in states.items() if name not in names + devices}


def all_states(device: torch.device) -> dict[str, Any]:
    """The states of the host's generators and of this process's devices."""
    states = host_states()
    if device.type != "cpu":
        kept = [torch.get_device_module(device).get_rng_state(each) for each in _devices_in_use(device)]
        states[f"torch_{device.type}_manual_seed"] = kept
    return states


def restore_all_states(states: Mapping[str, Any], device: torch.device) -> None:
    restore_host_states(states)
    saved = states.get(f"torch_{device.type}_manual_seed")
    if saved is None:
        return
    # Accelerate lists every visible device. Our ranks keep only their own, which fits whichever device they get now.
    by_number = saved if isinstance(saved, list) else [saved]
    for each in _devices_in_use(device):
        torch.get_device_module(device).set_rng_state(by_number[each.index % len(by_number)], each)


def _devices_in_use(device: torch.device) -> list[torch.device]:
    """A rank has one. A lone process, whose device has no number, may have spread its model over all."""
    if device.index is not None:
        return [device]
    return [torch.device(device.type, index) for index in range(torch.get_device_module(device).device_count())]


def synchronize_rng_state(rng_type: str, generator: torch.Generator | None = None) -> None:
    """Give every rank rank 0's state of `torch`, of the device (such as `cuda`), or of the `generator`."""
    kind, device = str(rng_type), PartialState().device
    if kind == "torch":
        generator = torch.default_generator
    if kind in ("torch", "generator") and generator is not None:
        read, write = generator.get_state, generator.set_state
    elif kind == device.type:
        module = torch.get_device_module(device)
        read, write = module.get_rng_state, module.set_rng_state
    else:
        raise ValueError(
            f"Cannot synchronize the random state {kind!r}. Use 'torch', 'generator' with a generator, "
            f"or the type of the ranks' device, which is {device.type!r}."
        )
    with announce("synchronize_rng_states"):
        write(broadcast(read().to(device)).cpu())


def synchronize_rng_states(rng_types: Iterable[str], generator: torch.Generator | None = None) -> None:
    for rng_type in rng_types:
        synchronize_rng_state(rng_type, generator)
