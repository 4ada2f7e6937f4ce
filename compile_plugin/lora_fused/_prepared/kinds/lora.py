"""What the kinds of LoRA layer share: A, B and a scale for each adapter."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from ..._compat import eager
from ..store.slots import Room, Use
from ..store.stacks import Numbers, Stack
from ..store.watch import Snapshot
from .kind import Kind, Reading, Reason, is_whole


class Lora(Kind):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__(layer)
        self.stacks: dict[str, Stack] = defaultdict(Stack)
        self.names: dict[int, str] = {}
        self.scales: dict[int, Tensor | float] = {}
        self.device = torch.device("cpu")
        self._stacked_scales = Numbers()

    @property
    def is_steady(self) -> bool:
        return not any(isinstance(scale, Tensor) for scale in self.scales.values())

    @property
    def copies_scales(self) -> bool:
        return self._stacked_scales.was_taken

    @property
    def has_stacked(self) -> bool:
        return "a" in self.stacks and self.stacks["a"].tensor.numel() > 0

    def parts(self, name: str) -> dict[str, Tensor | None]:
        """By role. A is [rank, in] and B is [out, rank]."""
        raise NotImplementedError

    def check_layer(self, seen: Snapshot) -> Reason | None:
        layer = self.layer
        seen.dicts(layer.lora_variant, *map(eager.children_of, layer.children()))
        return None

    def check(self, name: str, seen: Snapshot) -> Reason | Reading:
        layer, parts = self.layer, self.parts(name)
        a, b, *_ = tensors = tuple(each for each in parts.values() if each is not None)
        self.watch(name, seen, *tensors)
        seen.sizes(a)
        if name in layer.lora_variant and parts.get("magnitudes") is None:
            return Reason(f"adapter {name!r} is a {type(layer.lora_variant[name]).__name__}, not plain LoRA")
        if not all(is_whole(each) and each.device == a.device for each in tensors):
            return Reason(
                f"the weights of adapter {name!r} are sharded, offloaded or not plain parameters", True
            )
        if {"a": a.shape, "b": b.shape} != self.shapes(len(a)):
            return Reason(f"the matrices of adapter {name!r} do not fit each other or their layer")
        if isinstance(scale := layer.scaling[name], Tensor) and (scale.requires_grad or scale.numel() != 1):
            return Reason(f"the scale of adapter {name!r} is trained, or is not one number")
        return Reading(Room(rank=len(a)), tensors)

    def watch(self, name: str, seen: Snapshot, *tensors: Tensor) -> None:
        seen.addresses(*tensors)

    def put(self, slot: int, name: str | None) -> None:
        parts = {} if name is None else self.parts(name)
        for role in {*parts, *self.stacks}:
            self.stacks[role].put(slot, parts.get(role))
        self.names.pop(slot, None)
        self.scales.pop(slot, None)
        if name is not None:
            scale = self.layer.scaling[name]
            self.names[slot], self.scales[slot] = name, scale if isinstance(scale, Tensor) else float(scale)
            self.device = self.stacks["a"].sources[slot].device

    def shapes(self, rank: int) -> dict[str, tuple[int, ...]]:
        return {"a": (rank, self.layer.in_features), "b": (self.layer.out_features, rank)}

    def shapes_in_a_slot(self, rank: int) -> dict[str, tuple[int, ...]]:
        return self.shapes(rank)

    def stacked_rank(self, use: Use) -> int:
        return max(self.rank, use.max_rank)

    def stacked_scales(self, use: Use) -> Tensor:
        values = [float(self.scales.get(slot, 0)) for slot in range(use.room.adapters)]
        dtype = torch.float64 if self.stacks["a"].dtype == torch.float64 else torch.float32
        return self._stacked_scales.take(values, dtype, self.device, use)
