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
        f"{bank}.gather(0, {ids}.long()[:, None, None].expand(-1, *{bank}.shape[1:]))",
        f"{bank}.gather(0, {ids}.view(-1, 1, 1).repeat(1, *{bank}.shape[1:]).long())",
        f"torch.take_along_dim({bank}, {ids}.long().view(-1, 1, 1), 0)",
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


def several(p, x, chosen, count, outputs, inputs, equation):
    bank = p.given("bank", count, outputs, inputs, scale=inputs**-0.5)
    spread = f"{chosen}.long()[:, :, None, None]"
    own = p.let(
        f"{bank}[{chosen}]",
        f"{bank}.index_select(0, {chosen}.flatten()).unflatten(0, {chosen}.shape)",
        f"{bank}[None].take_along_dim({spread}, 1)",
        f"{bank}.expand(len({x}), -1, -1, -1).gather(1, {spread}.expand(-1, -1, *{bank}.shape[1:]))",
    )
    x_axes = equation.partition(",")[0]
    each = x if "k" in x_axes else f"{x}[:, None]"
    return p.let(
        f"torch.einsum('{equation}', {x}, {own})",
        f"({own} @ {each}[..., None]).squeeze(-1)",
        f"({own} * {each}[:, :, None]).sum(-1)",
    )


def top_k(p):
    tokens, k, count, rank = p.pick(5, 2, 1, 17), p.pick(2, 3, 1), p.pick(4, 3), p.pick(4, 3, 8)
    x = p.given("x", tokens, 24)
    chosen = p.given("ids", tokens, k, dtype=p.pick(torch.int64, torch.int32), high=count)
    weights = p.given("weights", tokens, k)
    value = several(p, x, chosen, count, rank, 24, "ti,tkoi->tko")
    value = p.let(value, f"{value} * {weights}[..., None]")
    value = p.let(value, value, f"{value}.tanh()")  # two lone gather-matmuls
    value = scaled(p, several(p, value, chosen, count, 20, rank, "tki,tkoi->tko"))
    if p.pick(True, True, False):
        value = p.let(
            f"{value}.sum(1)",
            f"({value} * {weights}.unsqueeze(-1)).sum(-2)",
            f"torch.einsum('tko,tk->to', {value}, {weights})",
            f"({weights}[:, None] @ {value})[:, 0]",
        )
        value = p.let(value, f"{linear(p, x, 20, 24, p.dtype)} + {value}")
    p.results.append(value)


def all_then_chosen(p):
    tokens, k = p.pick(5, 2, 1), p.pick(2, 1, 3)
    x, a, b = p.given("x", tokens, 24), p.given("a", 4, 3, 24, scale=0.2), p.given("b", 4, 20, 3)
    chosen = p.given("ids", tokens, k, dtype=torch.int64, high=4)
    every = p.let(f"torch.einsum('ter,eor->teo', torch.einsum('td,erd->ter', {x}, {a}), {b})")
    rows = p.let(f"torch.arange({tokens}, device=DEVICE)[:, None]")
    own = p.let(
        f"{every}[{rows}, {chosen}]",
        f"{every}[{rows}, {chosen} - 4]",
        f"{every}.take_along_dim({chosen}[..., None], 1)",
        f"{every}.gather(1, {chosen}[..., None].expand(-1, -1, {b}.shape[1]))",
    )
    p.results.append(p.let(own, f"{own}.sum(1)"))


def write(p):
    p.pick(layers, layers, layers, top_k, top_k, all_then_chosen)(p)


def layers(p):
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
