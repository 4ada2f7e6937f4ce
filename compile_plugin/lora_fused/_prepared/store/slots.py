"""The room that is reserved for adapters, each one's slot in it, and what a call asks of it."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ..._compat.eager import copy_all

_KIND = operator.attrgetter("kind")


class Room(NamedTuple):
    """Compiled graphs depend on these."""

    adapters: int = 0
    rank: int = 0
    tokens: int = 0  # trainable ones

    def grown_to(self, needed: "Room") -> "Room":
        count = self.adapters if needed.adapters <= self.adapters else max(needed.adapters, 2 * self.adapters)
        return Room(count, max(self.rank, needed.rank), max(self.tokens, needed.tokens))


def check_fit(room: Room, width: int, device: torch.device) -> None:
    """Memory is taken when a call needs it, but a hopeless reservation should fail at once."""
    try:
        torch.empty(room.adapters, room.rank, width, device=device)
    except (RuntimeError, TypeError) as error:
        raise torch.OutOfMemoryError(
            f"max_adapters, max_rank: {device} has no room for {room.adapters} adapters of rank {room.rank}"
        ) from error


def assign(slot_of: Mapping[str, int], names: Collection[str], count: int) -> dict[str, int]:
    """Adapters keep their slots where they can."""
    kept = {name: slot for name, slot in slot_of.items() if name in names and slot < count}
    taken = set(kept.values())
    free = (slot for slot in range(count) if slot not in taken)
    return {name: kept[name] if name in kept else next(free) for name in sorted(names)}


class Copy:
    """One that is made before each call."""

    def __init__(self, target: Tensor, source: Tensor) -> None:
        self.target, self.source = target, source
        self.kind = hash((target.dtype, source.dtype, target.is_contiguous()))  # alike ones share launches


def make_copies(copies: Collection[Copy]) -> None:
    for _, group in itertools.groupby(sorted(copies, key=_KIND), _KIND):
        alike = list(group)
        copy_all([each.target for each in alike], [each.source for each in alike])


Writes = list[tuple[Tensor, float]]  # float64 tensors of one element, and their new values


def make_writes(writes: Writes) -> None:
    """With one upload to each device."""
    by_device: dict[torch.device, Writes] = defaultdict(list)
    for write in writes:
        by_device[write[0].device].append(write)
    for device, own in by_device.items():
        targets, values = zip(*own, strict=True)
        on_host = torch.tensor(values, dtype=torch.float64, device="cpu", pin_memory=device.type == "cuda")
        copy_all(targets, on_host.to(device, non_blocking=True).unbind())


@dataclass
class Use:
    """What one call asks of the layers."""

    room: Room
    slot_of: Mapping[str, int]  # of the adapters that it uses
    is_mixed: bool = False
    disabled: bool = False
    max_rank: int = 0  # as the user gave it; without one, each layer's stacks have that layer's own rank
    needs_grad: bool = False
    trains: bool = False  # one of its adapters requires grad
    drops_out: bool = False
    in_plain_torch: bool = False  # it computes from stacks, and reads no adapter by address
    gradients_last: bool = False  # or else they are copied to their parameters
    copies: list[Copy] = field(default_factory=list)
    stacked: list[Tensor] = field(default_factory=list)  # the weights that a backward pass reads from stacks
