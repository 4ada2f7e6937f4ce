import math

import torch


def linear(p, x, outputs, inputs, dtype):
    if p.pick(False, True):
        w = p.given("w", inputs, outputs, dtype=dtype, scale=inputs**-0.5)
        return p.let(f"{x} @ {w}", f"F.linear({x}, {w}.t())", f"torch.tensordot({x}, {w}, 1)")
    w = p.given("w", outputs, inputs, dtype=dtype, scale=inputs**-0.5)
    return p.let(
        f"F.linear({x}, {w})",
        f"{x}.matmul({w}.T)",
        f"torch.einsum('...i,oi->...o', {x}, {w})",
        f"({x}.reshape(-1, {inputs}).mm({w}.mT)).view(*{x}.shape[:-1], {outputs})",
    )


def routed(p, x, ids, count, outputs, inputs, dtype, by_sequence):
    bank = p.given("bank", count, outputs, inputs, dtype=dtype, scale=inputs**-0.5)
    own = p.let(
        f"{bank}[{ids}]",
        f"{bank}.index_select(0, {ids})",
        f"F.embedding({ids}, {bank}.flatten(1)).view(-1, {outputs}, {inputs})",
    )
    if by_sequence:
        return p.let(f"{x} @ {own}.mT", f"torch.einsum('bsi,boi->bso', {x}, {own})", f"{x}.bmm({own}.mT)")
    return p.let(
        f"torch.einsum('ti,toi->to', {x}, {own})",
        f"torch.bmm({own}, {x}[:, :, None])[:, :, 0]",
        f"({x}.unsqueeze(1) @ {own}.transpose(1, 2)).squeeze(1)",
        f"({own} * {x}[:, None]).sum(-1)",
    )


def scaled(p, value):
    return p.let(f"{value} * 0.5", f"2.0 * {value}", f"{value} / 4") if p.pick(False, True) else value


def write(p):
    rows, width, count = p.pick(5, 1, 2, 17), p.pick(24, 33), p.pick(3, 2)
    shape = p.pick((rows,), (rows, 3), (rows, 1))
    spread = "[:, None, None]" if len(shape) == 2 else "[:, None]"
    inner = p.pick(p.dtype, torch.promote_types(p.dtype, torch.float32))
    style = p.pick("one", "bank", "bank or none", "masks", "rows")
    x = p.given("x", *shape, width)
    low = 0 if style == "bank" else -1
    ids = p.given("ids", rows, dtype=p.pick(torch.int64, torch.int32), low=low, high=count)
    p.places = siblings = p.pick(1, 2, 3)
    for _ in range(siblings):
        features, rank = p.pick(width, 20), p.pick(4, 1, 3, 8)
        if rank == 1 and math.prod(shape[1:]) == 1 and (rows == 1 or (style == "rows" and rows < 5)):
            p.places -= 1  # the product is then a single number, which the rule takes for a scale
        total = linear(p, x, features, width, p.dtype) if p.pick(True, False) else None
        total = total or p.let(f"{p.given('y', *shape, features)} * 1.5")
        for slot in range({"masks": count, "rows": min(rows, 2)}.get(style, 1)):
            chosen = list(range(slot, rows, 3))
            value = p.let(f"{x}[{chosen}]") if style == "rows" else x
            value = p.let(f"{value}.to({inner})")
            index = p.let(f"{ids}.clamp(min=0)") if style == "bank or none" else ids
            for outputs, inputs in ((rank, width), (features, rank)):
                if style.startswith("bank"):
                    value = routed(p, value, index, count, outputs, inputs, inner, len(shape) == 2)
                else:
                    value = linear(p, value, outputs, inputs, inner)
                value = scaled(p, value)
            if style in ("masks", "bank or none"):
                mask = p.let(f"({ids} {f'== {slot}' if style == 'masks' else '>= 0'}){spread}")
                value = p.let(
                    f"{value} * {mask}",
                    f"torch.where({mask}, {value}, 0)",
                    f"{value}.masked_fill(~{mask}, 0)",
                )
            if style == "rows":
                p.do(f"{total}[{chosen}] += {value}.to({p.dtype})")
            else:
                total = p.let(
                    f"{total} + {value}",
                    f"{value} + {total}",
                    f"{total}.add({value}, alpha=2)",
                    f"{total}.add_({value})",
                )
        p.results.append(p.let(f"{total}.to({p.dtype})"))
