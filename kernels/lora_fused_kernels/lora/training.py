"""A projection that trains: a shrink, an expand and one fused backward for all siblings.

Only the input and the rank-sized product are saved. Dropout's mask is made again from a seed. The forward
pass is two ops, so that a checkpoint's recomputation can leave out an expand whose output it does not need.
4-bit weights are unpacked inside the ops that read them, where no compiler can choose to save the result.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..library import define_opaque, without_autocast
from ..routing import group_rows
from .columns import MOST_MIXED, TILE, new_layout, padded, tiles_of_runs
from .factors import Dtypes, Factors, Gradients, Needs, Routing
from .four_bits import FourBits
from .joining import joined, layer_of
from .problem import Projection
from .reference import gate_for_each_token


def suits(p: Projection) -> bool:
    """Adapters that rows choose among share one dropout mask, so they must share its rate."""
    sizes = (*p.ranks, *(() if p.slots is None else p.slots.shape))
    if any(statically_known_true(size == 0) for size in sizes):
        return False
    rates = (p.dropouts[own.start : own.stop] for own in map(p.entries, range(p.siblings)))
    return p.slots is None or all(len(set(own)) <= 1 for own in rates)


def project(p: Projection) -> list[Tensor]:
    if p.slots is None and p.per_sibling > 1 and any(p.dropouts):  # each has a mask of its own
        outs = project(layer_of(p, 0))
        for layer in range(1, p.per_sibling):
            outs = project(layer_of(p, layer).added_to(outs))
        return outs
    p = joined(p)
    gates_train = torch.is_grad_enabled() and any(gate is not None and gate.requires_grad for gate in p.gates)
    if gates_train:  # autograd then sums a gate's gradient over the tokens that share it
        by_token = functools.partial(gate_for_each_token, slots=p.slots, tokens=p.x.shape[0])
        p = p._replace(gates=[None if gate is None else by_token(gate) for gate in p.gates])
    room = padded(functools.reduce(torch.sym_max, p.ranks))
    window = room if gates_train else _window(p, room)
    operands = (p.x, *p.weights, *p.biases, *p.addends, *p.a, *p.b, *p.gates)
    return list(_Training.apply(p, _routing(p, room, window), window, *operands))


def _routing(p: Projection, room: int, window: int) -> Routing:
    """A compiler makes it once for all layers."""
    if p.slots is None:
        return Routing()
    slots, each_slot = p.slots.contiguous(), torch.arange(p.slot_count + 1, device=p.x.device)
    order, bounds = (
        group_rows(slots) if p.order is None else p.order,
        (slots < each_slot[:, None]).sum(1).int(),
    )
    places, ranges = lay_out(slots, bounds, p.x.shape[0], room, window)
    return Routing(slots, places, ranges, order, bounds)


def _window(p: Projection, room: int) -> Any:
    """The columns of a token's rank-sized product: its own adapter's, or those of all that share its tile."""
    if p.slots is None:
        return room
    rows = p.slots.shape[0]
    if statically_known_true(rows == 1) or statically_known_true(p.x.shape[0] % (rows * TILE) == 0):
        return room
    all_used = room * (rows if statically_known_true(rows < p.slot_count) else p.slot_count)
    return all_used if statically_known_true(all_used <= MOST_MIXED) else room


def _cut(items: Sequence[Any], *counts: int) -> list[list[Any]]:
    rest = iter(items)
    return [list(itertools.islice(rest, count)) for count in counts]


def _grouped(args: Sequence[Any], *kinds: Any) -> list[Any]:
    """An op's flat arguments as these named tuples, and then the others."""
    groups, end = [], 0
    for kind in kinds:
        start, end = end, end + len(kind._fields)
        groups.append(kind(*args[start:end]))
    return [*groups, *args[end:]]


class _Training(torch.autograd.Function):
    """Compilers trace through it. A formula registered on the ops would add a Python layer to each call."""

    @staticmethod
    def forward(
        ctx: Any, p: Projection, routing: Routing, window: int, *_: Tensor | None
    ) -> tuple[Tensor, ...]:
        rates = list(p.dropouts or [0.0] * p.siblings)
        seed = torch.randint(2**62, (1,), device=p.x.device) if any(rates) else None
        gates_train = any(ctx.needs_input_grad[-p.siblings :])
        factors, dtypes = Factors(p.scales, p.gates, rates, seed), Dtypes(p.adapter_dtype, p.out_dtype)
        lows, *ungated = shrink(p.x, p.a, *routing, *factors, *dtypes, window, gates_train)
        ctx.scales, ctx.rates, ctx.weights, ctx.addends = p.scales, rates, len(p.weights), len(p.addends)
        ctx.dtypes, ctx.packing, ctx.block_scales = dtypes, p.four_bits[:2], len(p.block_scales)
        matrices = (*p.weights, *p.block_scales, *p.a, *p.b)
        ctx.save_for_backward(p.x, seed, lows, *routing, *matrices, *p.gates, *ungated)
        base = ([p.x] if p.weights else [], p.weights, p.biases, p.addends, *p.four_bits)
        return tuple(expand(lows, p.b, list(factors.kept_scales()), *routing, *dtypes, *base))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, seed, lows, *saved), n = ctx.saved_tensors, len(grads)
        routing, weights, block_scales, a, b, gates, ungated = _cut(
            saved, len(Routing._fields), ctx.weights, ctx.block_scales, n, n, n, 1
        )
        (for_x,), for_weights, for_biases, for_addends, for_a, for_b, for_gates = _cut(
            ctx.needs_input_grad[3:], 1, ctx.weights, n, ctx.addends, n, n, n
        )
        needs = Needs(for_x, any(for_a), any(for_b), any(for_gates))
        factors = Factors(ctx.scales, gates, ctx.rates, seed)
        given = (list(grads), lows, x, weights, a, b, *routing, *factors, *ctx.dtypes)
        found = fused_backward(*given, *ctx.packing, block_scales, list(needs)) if any(needs) else []
        x_grad, a_grads, b_grads, low_grads = _cut(found, needs.x, n * needs.a, n * needs.b, needs.gates)

        def gate_grad(i: int) -> Tensor:
            low, low_grad = (each[0][i, :, : gates[i].shape[1]] for each in (ungated, low_grads))
            low = torch.where((gates[i] == 0) & ~low.isfinite(), 0, low)
            return low * low_grad * factors.kept_scales()[i]

        formulas = (
            ([for_x], x_grad.__getitem__),
            (for_weights, lambda i: grads[i].T @ x),
            (for_biases, lambda i: grads[i].sum(0)),
            (for_addends, grads.__getitem__),
            (for_a, a_grads.__getitem__),
            (for_b, b_grads.__getitem__),
            (for_gates, gate_grad),
        )
        with without_autocast(x.device):
            return (
                None,
                None,
                None,
                *(make(i) if own else None for flags, make in formulas for i, own in enumerate(flags)),
            )


@functools.cache
def _kernels() -> Any:
    from .gpu import training

    return training


def _new_layout(slots: Tensor, bounds: Tensor, tokens: int, *_: int) -> tuple[Tensor, Tensor]:
    """With ranges enough for sorted tokens: a run for each slot, and two of rows with none."""
    slot_count = bounds.shape[0] - 1
    return new_layout(slots, slot_count, tiles_of_runs(tokens, slot_count + 2))


def _lay_out(slots: Tensor, bounds: Tensor, tokens: int, room: int, window: int) -> tuple[Tensor, Tensor]:
    layout = _new_layout(slots, bounds, tokens)
    if tokens:
        _kernels().lay_out(slots, bounds, layout, tokens, room, window)
    return layout


def _new_lows(x: Tensor, a: Sequence[Tensor], *args: Any) -> list[Tensor]:
    *_, adapter_dtype, out_dtype, window, keeps_ungated = args
    dtypes = [Dtypes(adapter_dtype, out_dtype).lows] + [torch.float32] * keeps_ungated
    return [x.new_empty((len(a), x.shape[0], window), dtype=each) for each in dtypes]


def _shrink(x: Tensor, a: Sequence[Tensor], *args: Any) -> list[Tensor]:
    """[siblings, tokens, window]: `(x * mask) @ a.T`, gated but not scaled; if asked, also without gates."""
    if not x.shape[0]:
        return _new_lows(x, a, *args)
    routing, factors, dtypes, window, keeps_ungated = _grouped(args, Routing, Factors, Dtypes)
    ungated = x.new_zeros((len(a), len(x), window), dtype=torch.float32) if keeps_ungated else None
    lows = _kernels().shrink(x, a, routing, factors, dtypes, window, ungated)
    return [lows] if ungated is None else [lows, ungated]


def _new_outputs(lows: Tensor, b: Sequence[Tensor], scales: Sequence[float], *args: Any) -> list[Tensor]:
    _, dtypes, *_ = _grouped(args, Routing, Dtypes)
    return [lows.new_empty((lows.shape[1], each.shape[-2]), dtype=dtypes.out) for each in b]


def _expand(lows: Tensor, b: Sequence[Tensor], scales: Sequence[float], *args: Any) -> list[Tensor]:
    """`linear(x, weight, bias)` or `addend`, plus `scale * low @ b.T`."""
    if not lows.shape[1]:
        return _new_outputs(lows, b, scales, *args)
    gpu = _kernels()
    routing, dtypes, base, stored = _grouped(args, Routing, Dtypes, gpu.Base, FourBits)
    with without_autocast(lows.device):
        outs: list[Tensor] = gpu.expand(base, stored, lows, b, routing, Factors(scales, ()), dtypes)
    return outs


def _new_gradients(
    lows: Tensor, x: Tensor, a: Sequence[Tensor], b: Sequence[Tensor], needs: Needs
) -> Gradients:
    return Gradients(
        x.new_empty(x.shape) if needs.x else None,
        [each.new_empty(each.shape) for each in a] if needs.a else [],
        [each.new_empty(each.shape) for each in b] if needs.b else [],
        lows.new_zeros(lows.shape, dtype=torch.float32) if needs.gates else None,
    )


def _backward(
    grads: Sequence[Tensor], lows: Tensor, x: Tensor, weights: Sequence[Tensor], a: Sequence[Tensor],
    b: Sequence[Tensor], *args: Any,
) -> list[Tensor]:  # fmt: skip
    gpu = _kernels()
    routing, factors, dtypes, stored, flags = _grouped(args, Routing, Factors, Dtypes, FourBits)
    s, needs = gpu.Saved(grads, lows, x, weights, a, b, routing), Needs(*flags)
    if not x.shape[0]:
        return [each.zero_() for each in _new_gradients(lows, x, a, b, needs).flat()]
    found = _new_gradients(lows, x, a, b, needs._replace(x=False))
    with without_autocast(x.device):
        found = gpu.backward(s, stored, factors, dtypes, needs, found)
    return found.flat()


_ROUTING = ", ".join(f"Tensor? {name}" for name in Routing._fields)
_FACTORS = "float[] scales, Tensor?[] gates, float[] rates, Tensor? seed"
_FOUR_BITS = "str codes, int block_size, Tensor[] block_scales"
_DTYPES = "ScalarType adapter_dtype, ScalarType out_dtype"
lay_out = define_opaque(
    "train_lay_out(Tensor slots, Tensor bounds, SymInt tokens, SymInt room, SymInt window) "
    "-> (Tensor, Tensor)",
    _lay_out,
    _new_layout,
)
shrink = define_opaque(
    f"train_shrink(Tensor x, Tensor[] a, {_ROUTING}, {_FACTORS}, {_DTYPES}, SymInt window, "
    "bool keeps_ungated) -> Tensor[]",
    _shrink,
    _new_lows,
)
expand = define_opaque(
    f"train_expand(Tensor lows, Tensor[] b, float[] scales, {_ROUTING}, {_DTYPES}, Tensor[] inputs, "
    f"Tensor[] weights, Tensor?[] biases, Tensor[] addends, {_FOUR_BITS}) -> Tensor[]",
    _expand,
    _new_outputs,
)
fused_backward = define_opaque(
    "train_backward(Tensor[] grads, Tensor lows, Tensor x, Tensor[] weights, Tensor[] a, Tensor[] b, "
    f"{_ROUTING}, {_FACTORS}, {_DTYPES}, {_FOUR_BITS}, bool[] needs) -> Tensor[]",
    _backward,
    lambda _, lows, x, weights, a, b, *args: _new_gradients(lows, x, a, b, Needs(*args[-1])).flat(),
)
