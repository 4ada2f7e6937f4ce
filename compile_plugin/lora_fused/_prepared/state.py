"""What we keep on each adapted layer of a prepared model."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._compat.dynamo import mark_static
from .bank import Bank
from .routing import AnyOperands, Operands, Switchboard
from .stacked_bank import StackedBank


@contextlib.contextmanager
def bookkeeping() -> Iterator[None]:
    """What is made here outlives the caller's mode."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class LayerState:
    """The compiled forward reads only `board` and `operands`, so a new mix passes its guards."""

    def __init__(self, board: Switchboard) -> None:
        self.board = board
        self.banks: dict[str, Bank] = {}
        self.usual: Operands | None = None  # None: PEFT's forward runs
        self.operands: AnyOperands | None = None
        self.override: Any = None  # gives a saved module or trainable tokens their operands, call by call
        self.norms: Tensor | None = None  # DoRA's
        self._tables: dict[str, tuple[list[Any], Tensor]] = {}
        self._frozen: set[str] = set()

    def bank(self, role: str, device: torch.device) -> Bank:
        kind = StackedBank if device.type == "xla" else Bank
        if type(held := self.banks.get(role)) is not kind:
            if held is not None:
                held.release()
            self.banks[role] = kind()
        return self.banks[role]

    def table(self, name: str, values: list[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
        """An entry for each slot. It is updated in place, since a CUDA graph holds its address."""
        held, tensor = self._tables.get(name, (None, None))
        new, must_stay = (
            torch.tensor(values, dtype=dtype, device="cpu"),
            name in self._frozen and held != values,
        )
        if (
            tensor is None
            or (tensor.shape, tensor.dtype, tensor.device) != (new.shape, dtype, device)
            or must_stay
        ):
            held, tensor = None, mark_static(torch.empty_like(new, device=device))
            self._frozen.discard(name)
        if held != values:
            tensor.copy_(new)
        self._tables[name] = values, tensor
        return tensor

    def freeze_tables(self) -> None:
        """A backward pass may yet read them, so the next change goes into a new tensor."""
        self._frozen.update(self._tables)

    def release(self) -> None:
        for bank in self.banks.values():
            bank.release()
        self.usual = self.operands = self.override = self.norms = None
