"""`trainable_token_indices`: each adapter replaces some rows of an embedding, and of the head tied to it."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._compat import eager, peft
from ..store.slots import Room, Use
from ..store.stacks import Numbers, Stack, take_all
from ..store.watch import Snapshot
from ..subclassing import plain_class
from .kind import Kind, Operands, Reading, Reason, is_whole, why_called
from .plain_modules import scaled_like, why_not_plain
from .rows import Rows, own


@dataclass(eq=False, slots=True)
class TokenOperands:
    """By slot. The two tables have a last entry for no slot."""

    rows: Tensor
    tokens: Tensor  # padded with -1
    columns: Tensor  # padded with other tokens, so that a head can write all of them without a clash

    def apply(self, layer: peft.TokensWrapper, rows: Rows, *args: Any, **kwargs: Any) -> Tensor:
        (x,), original = (*args, *kwargs.values()), layer.original_module
        if x.numel() == 0 or x.device != self.rows.device:
            return NotImplemented
        slots, *others = (slots for slots, _ in rows.columns(x.device))
        for other in others:  # at most one of a row's adapters has any tokens
            slots = torch.where(self.tokens[other, 0] >= 0, other, slots)
        if isinstance(original, nn.Embedding):
            out = self._embedding(original, rows.split(layer, x), slots)
            return scaled_like(original, out.view(*x.shape, out.shape[-1]))
        out = self._head(original, rows.split(layer, x), slots)
        return out.view(*x.shape[:-1], out.shape[-1])

    def _embedding(self, original: nn.Embedding, tokens: Tensor, slots: Tensor) -> Tensor:
        rows, padding = self.rows, original.padding_idx
        if padding is not None and rows.requires_grad:
            rows = torch.where((self.tokens[:-1] == padding)[..., None], rows.detach(), rows)
        numbers = torch.arange(rows.shape[1], device=rows.device)
        number = torch.where(tokens[..., None] == self.tokens[slots][:, None], numbers, -1).amax(-1)
        trained = rows[slots[:, None], number].to(original.weight.dtype)
        return torch.where((number >= 0)[..., None], trained, F.embedding(tokens, original.weight, padding))

    def _head(self, original: nn.Linear, hidden: Tensor, slots: Tensor) -> Tensor:
        out = F.linear(hidden, original.weight, original.bias)
        trained = torch.bmm(hidden, own(self.rows, slots).to(original.weight.dtype).mT)
        columns = self.columns[slots][:, None].expand_as(trained)
        if original.bias is not None:
            trained = (trained + original.bias[columns]).to(out.dtype)
        trained = torch.where((self.tokens[slots] >= 0)[:, None], trained, out.gather(2, columns))
        return out.scatter(2, columns, trained)


@functools.lru_cache(1024)
def _padded(tokens: tuple[int, ...], room: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A slot's entries in `TokenOperands`' two tables."""
    return (*tokens, *[-1] * (room - len(tokens))), (*tokens, *sorted(set(range(room)) - set(tokens)))[:room]


class TrainedTokens(Kind):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__(layer)
        self._rows, self._tables = Stack(), (Numbers(), Numbers())
        self._tokens: dict[int, tuple[int, ...]] = {}

    @staticmethod
    def claims(layer: nn.Module) -> bool:
        return plain_class(layer) is peft.TokensWrapper

    def check_layer(self, seen: Snapshot) -> Reason | None:
        inner, original = self.layer.token_adapter, self.layer.original_module
        seen.modules(inner)
        seen.dicts(
            eager.children_of(inner), eager.parameters_of(inner.trainable_tokens_delta), inner.token_indices
        )
        if cause := why_called(inner):
            return Reason(f"its token adapter {cause}", True)
        if getattr(original, "bias", None) is not None and not peft.tokens_keep_the_bias(self.layer):
            return Reason("this release of PEFT drops the bias of a head with trainable tokens", True)
        return why_not_plain(original, seen)

    def adapters(self) -> dict[str, tuple[object, ...]]:
        inner = self.layer.token_adapter
        return {
            name: (rows, inner.token_indices.get(name)) for name, rows in inner.trainable_tokens_delta.items()
        }

    def _parts(self, name: str) -> tuple[Tensor, tuple[int, ...]]:
        inner = self.layer.token_adapter
        return inner.trainable_tokens_delta[name], tuple(map(int, inner.token_indices[name]))

    def check(self, name: str, seen: Snapshot) -> Reason | Reading:
        (rows, tokens), weight = self._parts(name), self.layer.original_module.weight
        seen.addresses(rows)
        seen.lists(self.layer.token_adapter.token_indices[name])
        if len(set(tokens)) != len(tokens) or not all(0 <= token < len(weight) for token in tokens):
            return Reason(f"the trainable tokens of adapter {name!r} repeat or are out of range", True)
        if not is_whole(rows) or rows.device != weight.device:
            return Reason(f"the trainable tokens of adapter {name!r} are sharded or offloaded", True)
        return Reading(Room(tokens=len(tokens)), (rows,))

    def put(self, slot: int, name: str | None) -> None:
        rows, self._tokens[slot] = (None, ()) if name is None else self._parts(name)
        self._rows.put(slot, rows)

    def _follows_the_slots(self, use: Use) -> bool:
        """Whether the call's slots name just those adapters that PEFT would use."""
        wrapper, inner = self.layer, self.layer.token_adapter
        if inner.disable_adapters and inner.merged:
            inner.unmerge()  # as PEFT's forward would
        named = [name for name, slot in use.slot_of.items() if self._tokens.get(slot)]
        if use.is_mixed and not wrapper.disable_adapters:
            return not use.disabled and not (named and (inner.disable_adapters or inner.merged))
        return len(named) <= 1 and named == self.applied()

    def operands(self, use: Use) -> Operands | None:
        if not self._rows.was_filled or not self._follows_the_slots(use):
            return None
        room, weight = use.room.tokens, self.layer.original_module.weight
        found = take_all({"rows": self._rows}, {"rows": (room, weight.shape[1])}, weight.device, use)
        listed = (_padded(self._tokens.get(slot, ()), room) for slot in range(use.room.adapters + 1))
        tables = zip(self._tables, zip(*listed, strict=True), strict=True)
        return TokenOperands(
            found["rows"], *(t.take(own, torch.int64, weight.device, use) for t, own in tables)
        )
