"""Random projections, and their float64 results by way of a gather."""

import itertools

import torch
import torch.nn.functional as F

from lora_fused_kernels.lora.four_bits import CODES
from lora_fused_kernels.lora.problem import Projection
from lora_fused_kernels.lora.table import Format, Table
from support import DEVICE


def projection(
    tokens=37,
    depth=65,
    widths=(40, 17, 72),
    form="bank",
    ranks=(3, 3, 3),
    row_length=1,
    start="base",
    extras=False,
    gate_shape=None,
    strided=False,
    dtype=torch.float32,
    adapter_dtype=None,
    scale=0.5,
    device=DEVICE,
):
    adapter_dtype = adapter_dtype or dtype

    def random(*shape, dtype):
        tensor = (torch.randn(shape, device=device) * shape[-1] ** -0.5).to(dtype)
        return tensor.mT.contiguous().mT if strided and len(shape) > 1 else tensor

    shapes = [((len(ranks),), ranks[0])] if form == "bank" else [((), rank) for rank in ranks]
    entries = [(bank, rank, width) for width in widths for bank, rank in shapes]
    rows = tokens // row_length
    slots = (
        None if form == "dense" else (torch.randperm(rows, device=device) + 1).int() % (len(ranks) + 1) - 1
    )

    def some(make, items):
        return [make(item) if extras and i % 3 != 1 else None for i, item in enumerate(items)]

    return Projection(
        x=random(tokens, depth, dtype=dtype) * depth**0.5,
        weights=[random(width, depth, dtype=dtype) for width in widths if start == "base"],
        biases=some(lambda width: random(width, dtype=dtype) if start == "base" else None, widths),
        addends=[random(tokens, width, dtype=dtype) for width in widths if start == "addend"],
        a=[random(*bank, rank, depth, dtype=adapter_dtype) for bank, rank, _ in entries],
        b=[random(*bank, width, rank, dtype=adapter_dtype) for bank, rank, width in entries],
        scales=[scale * (1 + i % 3) for i in range(len(entries))],
        gates=some(lambda entry: random(*gate_shape or [rows], entry[1], dtype=torch.float32), entries),
        b_biases=some(lambda entry: None if entry[0] else random(entry[2], dtype=adapter_dtype), entries),
        slots=slots,
        order=None if slots is None else slots.argsort().int(),
        adapter_dtype=adapter_dtype,
        out_dtype=dtype,
    )


def with_slots(p, *slots):
    slots = torch.tensor(slots, dtype=torch.int32, device=p.x.device)
    return p._replace(slots=slots, order=slots.argsort().int())


def by_address(p, ranks, narrow=None, scales=(1.0, 2.0, 4.0)):
    """A banked projection whose slots are cut to these ranks, the same through tables, and those tables.

    A rank of 0 leaves its slot empty. Odd slots are stored in `narrow`.
    """
    wide, room = p.a[0].dtype, p.ranks[0]
    tables = [Table(len(ranks), Format(room, wide, narrow or wide), p.x.device) for _ in p.a]
    for table, a, b in zip(tables, p.a, p.b, strict=True):
        for slot, rank in enumerate(ranks):
            dtype, scale = table.format[1 + slot % 2], scales[slot % len(scales)]
            own_a, own_b = (
                each.to(dtype).clone() for each in (a[slot, :rank], b[slot, :, :rank].contiguous())
            )
            a[slot], b[slot] = F.pad(own_a, (0, 0, 0, room - rank)) * scale, F.pad(own_b, (0, room - rank))
            if rank:
                assert table.takes(own_a, own_b)
                table.put(slot, own_a, own_b, scale)
    tabled = p._replace(a=[], b=[], tables=[table.tensor for table in tables], table_sizes=[room, *p.widths])
    return p, tabled._replace(table_wide=wide, table_narrow=narrow or wide), tables


def in_four_bits(p, codes="nf4", block_size=64, nested=True, storage=torch.uint8):
    """A projection with random 4-bit weights in float64, and the same with them as they are stored."""
    weights, packed, scales, (_, depth), device = [], [], [], p.x.shape, p.x.device
    for width in p.widths:
        indices = torch.randint(16, (width * depth,), device=device)
        block = torch.arange(width * depth, device=device) // block_size
        blocks = int(block[-1]) + 1
        own = [(scale := (torch.rand(blocks, device=device) + 1) * depth**-0.5)]
        if nested:
            factors = (torch.rand(-(-blocks // 256), device=device) + 1) * depth**-0.5
            choices, numbers = torch.randint(256, (blocks,), device=device), torch.randn(256, device=device)
            own = [factors, choices.to(torch.uint8), numbers, scale[0].clone()]
            scale = numbers[choices] * factors[torch.arange(blocks, device=device) // 256] + own[3]
        weights.append(
            (torch.tensor(CODES[codes], device=device)[indices].double() * scale[block]).view(-1, depth)
        )
        packed.append((indices[::2] * 16 + indices[1::2]).to(torch.uint8).view(storage)[:, None])
        scales += own
    stored = p._replace(weights=packed, codes=codes, block_size=block_size, block_scales=scales)
    return p._replace(weights=weights), stored


def expected(p, dtype=None):
    """In float64, or with each step in the problem's own dtypes, as eager PEFT would."""

    def cast(tensor, own):
        return tensor.to(dtype or own)

    def by_token(by_row):
        return by_row.repeat_interleave(tokens // max(len(by_row), 1), 0)

    tokens = len(p.x)
    layers = [None] if p.slots is None else by_token(p.slots.long().view(len(p.slots), p.stack)).T
    outs = []
    for sibling, width in enumerate(p.widths):
        out = cast(p.addends[sibling] if p.addends else p.x.new_zeros(tokens, width), p.out_dtype)
        if p.weights:
            out = cast(p.x, p.out_dtype) @ cast(p.weights[sibling], p.out_dtype).T
        if p.biases[sibling] is not None:
            out = out + p.biases[sibling]
        for (layer, slots), (slot, entry) in itertools.product(
            enumerate(layers), enumerate(p.entries(sibling))
        ):
            x, a, b = (cast(t, p.adapter_dtype) for t in (p.x, p.a[entry], p.b[entry]))
            low = (a[slots] @ x[:, :, None])[:, :, 0] if p.banked else x @ a.T
            if (gate := p.gates[entry]) is not None:
                gate = gate.repeat_interleave(tokens // gate.shape[-2], -2)
                gate = gate[slots, torch.arange(tokens)] if gate.dim() == 3 else gate
                low = (low * gate).to(low.dtype)
            delta = (b[slots] @ low[:, :, None])[:, :, 0] if p.banked else low @ b.T
            if p.b_biases[entry] is not None:
                delta = delta + p.b_biases[entry]
            if p.strengths is not None:
                delta = delta * by_token(p.strengths)[:, layer, None]
            used = True if slots is None else (slots >= 0 if p.banked else slots == slot)[:, None]
            out = out + torch.where(torch.as_tensor(used, device=x.device), delta * p.scales[entry], 0)
        outs.append(cast(out, p.out_dtype))
    return outs
