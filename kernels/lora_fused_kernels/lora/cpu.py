"""The routed ops as grouped matmuls: rows are sorted by adapter, and each adapter in use gets one matmul.

The grouping is read on the host, so on a GPU these serve only what Triton cannot take.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from . import table
from .problem import Projection
from .reference import for_each_token, gate_for_each_token

_MOST_TOKENS_TO_PAD = 16
_MOST_TOKENS_TO_REMEMBER = 1024
_MOST_BYTES_TO_STACK = 2**17  # of one matrix


class Groups:
    """The tokens that use an adapter, in order of their slots."""

    def __init__(self, slots: Tensor, tokens: int) -> None:
        ordered, self.tokens = for_each_token(slots, tokens).sort(stable=True)
        used, sizes = ordered.unique_consecutive(return_counts=True)
        self.slots: list[int] = used.tolist()
        self.sizes: list[int] = sizes.tolist()
        if self.slots and self.slots[0] < 0:
            del self.slots[0]
            self.tokens = self.tokens[self.sizes.pop(0) :]
        self.is_one_for_all = self.sizes == [tokens]  # so nothing is gathered or scattered

    @functools.cached_property
    def padding(self) -> tuple[Tensor, Tensor]:
        """With equal groups for the first slot to the last: the token at each position, and the reverse."""
        longest = max(self.sizes)
        starts = [(slot - self.slots[0]) * longest for slot in self.slots]
        pairs = zip(starts, self.sizes, strict=True)
        positions = self.tokens.new_tensor([start + i for start, size in pairs for i in range(size)])
        # Padding repeats token 0, and its results are dropped.
        return self.tokens.new_zeros(starts[-1] + longest).index_copy_(0, positions, self.tokens), positions

    @functools.cached_property
    def positions_by_token(self) -> Tensor:
        """`padding`'s positions in the tokens' own order."""
        return self.padding[1][self.tokens.argsort()]

    def split(self, by_token: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
        if self.is_one_for_all:
            return (_cast(by_token, dtype),)
        return _cast(by_token.index_select(0, self.tokens), dtype).split_with_sizes(self.sizes)

    def add_into(self, out: Tensor, parts: list[Tensor]) -> None:
        if not parts:
            return
        total = torch.cat(parts) if len(parts) > 1 else parts[0]
        if self.is_one_for_all:
            out.add_(total)
        elif total.dtype == out.dtype:
            out.index_add_(0, self.tokens, total)
        else:  # sum first and round once
            out.index_copy_(0, self.tokens, (out.index_select(0, self.tokens) + total).to(out.dtype))


@functools.lru_cache(maxsize=32)
def _remembered_groups(slots: tuple[int, ...], tokens: int) -> Groups:
    """All layers of a step have the same slots, and for few tokens grouping costs more than the adapters."""
    return Groups(torch.tensor(slots, dtype=torch.int32, device="cpu"), tokens)


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)  # a no-op `to` costs a dispatch


def gather_matmul(
    x: Tensor, bank: Tensor, slots: Tensor, out: Tensor, scale: float, dtype: torch.dtype
) -> None:
    """Add the scaled product into `out`."""
    groups = Groups(slots, x.shape[0])
    pairs = zip(groups.slots, groups.split(x, dtype), strict=True)
    groups.add_into(out, [F.linear(rows, _cast(bank[slot], dtype)) * scale for slot, rows in pairs])


def bank_gradient(grad: Tensor, x: Tensor, slots: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    groups = Groups(slots, x.shape[0])
    wide = torch.promote_types(dtype, torch.float32)
    out = x.new_zeros((count, grad.shape[1], x.shape[1]), dtype=dtype)
    for slot, grad_rows, rows in zip(
        groups.slots, groups.split(grad, wide), groups.split(x, wide), strict=True
    ):
        out[slot] = grad_rows.T @ rows
    return out


class _Padded:
    """Neighbouring slots with groups of like size, padded to one size, so that two `bmm` serve them all."""

    def __init__(self, p: Projection, groups: Groups) -> None:
        self._p, self._groups, self._longest = p, groups, max(groups.sizes)
        self._span = slice(groups.slots[0], groups.slots[-1] + 1)
        self._tokens, self._positions = groups.padding

    @staticmethod
    def suits(p: Projection, groups: Groups) -> bool:
        """It saves the calls' overhead, which matters only for small groups."""
        if (
            not (p.banked or p.tables)
            or len(groups.slots) < 2
            or any(bias is not None for bias in p.b_biases)
        ):
            return False
        span = groups.slots[-1] + 1 - groups.slots[0]
        return max(groups.sizes) <= _MOST_TOKENS_TO_PAD and span <= 2 * len(groups.slots)

    def _pad(self, by_token: Tensor) -> Tensor:
        return by_token.index_select(0, self._tokens).view(-1, self._longest, by_token.shape[1])

    def _in_span(self, bank: Tensor) -> Tensor:
        return bank if self._span == slice(0, bank.shape[0]) else bank[self._span]

    @functools.cached_property
    def _x(self) -> Tensor:
        return self._pad(_cast(self._p.x, self._p.adapter_dtype))

    @functools.cached_property
    def _one_by_one(self) -> "_OneByOne":
        return _OneByOne(self._p, self._groups)

    def _banks(self, sibling: int) -> tuple[Tensor, Tensor, float] | None:
        """A table's adapters are copied into banks if they are alike, and small enough to repay it."""
        p = self._p
        if not p.tables:
            return self._in_span(p.a[sibling]), self._in_span(p.b[sibling]), 1.0
        found = table.read(p.tables[sibling], list(range(self._span.start, self._span.stop)))
        if None in found:
            return None
        a, b, scales = zip(*found, strict=True)
        is_small = max(a[0].nbytes, b[0].nbytes) <= _MOST_BYTES_TO_STACK
        are_alike = len(set(scales)) == len(set(map(Tensor.size, a))) == 1
        return (torch.stack(a), torch.stack(b), scales[0]) if is_small and are_alike else None

    def add_into(self, out: Tensor, sibling: int) -> None:
        p, banks = self._p, self._banks(sibling)
        if banks is None:
            self._one_by_one.add_into(out, sibling)
            return
        a, b, scale = _cast(banks[0], p.adapter_dtype), _cast(banks[1], p.adapter_dtype), banks[2]
        low = torch.bmm(self._x, a.mT)
        if (gate := p.gates[sibling]) is not None:
            by_slot = gate.dim() == 3 and gate.shape[1] == 1
            gate = self._in_span(gate) if by_slot else self._pad(_by_token(gate, p))
            _gate_in_place(low, gate[..., : low.shape[2]])
        delta = torch.baddbmm(low.new_empty(()), low, b.mT, beta=0, alpha=scale * p.scales[sibling])
        if self._positions.shape[0] == out.shape[0]:  # every token has an adapter, so nothing is scattered
            out.add_(delta.flatten(0, 1).index_select(0, self._groups.positions_by_token))
        else:
            self._groups.add_into(out, [delta.flatten(0, 1).index_select(0, self._positions)])


class _OneByOne:
    """Two matmuls for each adapter in use."""

    def __init__(self, p: Projection, groups: Groups) -> None:
        self._p, self._groups = p, groups
        self._inputs = groups.split(p.x, p.adapter_dtype)
        self._unread = p.x.new_empty((), dtype=p.adapter_dtype)

    def _adapters(self, sibling: int) -> list[tuple[int, tuple[Tensor, Tensor, float] | None]]:
        """For each group, its position in the projection's lists, and its A, its B and a scale of its own."""
        p, slots, first = self._p, self._groups.slots, self._p.entries(sibling).start
        if p.tables:
            return [(first, found) for found in table.read(p.tables[sibling], slots)]
        if p.banked:
            return [(first, (p.a[first][slot], p.b[first][slot], 1.0)) for slot in slots]
        return [(first + slot, (p.a[first + slot], p.b[first + slot], 1.0)) for slot in slots]

    def add_into(self, out: Tensor, sibling: int) -> None:
        p, groups, dtype = self._p, self._groups, self._p.adapter_dtype
        gates: dict[int, tuple[Tensor, ...]] = {}
        deltas = []
        for group, (rows, (entry, found)) in enumerate(
            zip(self._inputs, self._adapters(sibling), strict=True)
        ):
            if found is None:
                deltas.append(rows.new_zeros(len(rows), out.shape[1]))
                continue
            a, b, scale = found
            low = F.linear(rows, _cast(a, dtype))
            if (gate := p.gates[entry]) is not None:
                if entry not in gates:
                    gates[entry] = groups.split(_by_token(gate, p), gate.dtype)
                _gate_in_place(low, gates[entry][group][:, : len(a)])
            scale, b_bias = scale * p.scales[entry], p.b_biases[entry]
            start, start_scale = (self._unread, 0) if b_bias is None else (_cast(b_bias, dtype), scale)
            deltas.append(torch.addmm(start, low, _cast(b, dtype).t(), beta=start_scale, alpha=scale))
        groups.add_into(out, deltas)


def _gate_in_place(low: Tensor, gate: Tensor) -> None:
    """`apply_gate` in a third of the ops, since no gradient passes here."""
    low.mul_(gate).masked_fill_(gate.logical_not(), 0)


def _by_token(gate: Tensor, p: Projection) -> Tensor:
    return gate_for_each_token(gate, p.slots, p.x.shape[0])


def _columns(p: Projection) -> list[Projection]:
    """One for each place in a stack that some row fills, with its strengths as gates."""
    assert p.slots is not None, "without routing, the decomposition is the CPU form"
    if p.slots.dim() == 1:
        return [p if p.strengths is None else p._replace(gates=[p.strengths[:, None]] * p.siblings)]
    gates = [None] * p.stack if p.strengths is None else p.strengths.split(1, 1)
    columns = zip(p.slots.unbind(1), gates, (p.slots >= 0).any(0).tolist(), strict=True)
    return [p._replace(slots=slots, gates=[gate] * p.siblings) for slots, gate, is_used in columns if is_used]


def _adapters(p: Projection) -> _Padded | _OneByOne:
    assert p.slots is not None
    tokens = p.x.shape[0]
    are_few = tokens <= _MOST_TOKENS_TO_REMEMBER
    groups = _remembered_groups(tuple(p.slots.tolist()), tokens) if are_few else Groups(p.slots, tokens)
    return _Padded(p, groups) if _Padded.suits(p, groups) else _OneByOne(p, groups)


def start_of(p: Projection, sibling: int, dtype: torch.dtype) -> Tensor:
    """A new tensor for the adapters to be added into, in `dtype` or a wider one."""
    if p.weights:
        out = F.linear(p.x, p.weights[sibling], p.biases[sibling])
        return _cast(out, torch.promote_types(out.dtype, dtype))
    if p.addends:
        dtype = torch.promote_types(p.addends[sibling].dtype, dtype)
        return p.addends[sibling].to(dtype, memory_format=torch.contiguous_format, copy=True)
    return p.x.new_zeros((p.x.shape[0], p.widths[sibling]), dtype=dtype)


def project(p: Projection) -> list[Tensor]:
    columns = list(map(_adapters, _columns(p)))
    outs = []
    for sibling in range(p.siblings):
        out = start_of(p, sibling, p.out_dtype)
        if len(columns) > 1:  # sum first and round once
            out = _cast(out, torch.promote_types(out.dtype, p.adapter_dtype))
        for adapters in columns:
            adapters.add_into(out, sibling)
        outs.append(_cast(out, p.out_dtype))
    return outs
