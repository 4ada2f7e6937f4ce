import torch

SIZE = 13


def look_up(p, table, tokens):
    column = f"{tokens}.long().reshape(-1, 1)"
    return p.let(
        f"F.embedding({tokens}, {table})",
        f"F.embedding({tokens}, {table}, padding_idx=1)",
        f"{table}[{tokens}]",
        f"{table}.index_select(0, {tokens}.flatten()).view(*{tokens}.shape, -1)",
        f"{table}.take_along_dim({column}, 0).view(*{tokens}.shape, -1)",
        f"{table}.gather(0, {column}.expand(-1, {table}.shape[1])).view(*{tokens}.shape, -1)",
    )


def either(p, mask, first, second):
    return p.let(f"torch.where({mask}, {first}, {second})", f"{second}.where(~{mask}, {first})")


def replaced(p, table, tokens, width):
    rows = p.given("rows", 3, width)
    index = p.given("index", 3, dtype=torch.int64, high=SIZE, is_unique=True)
    if p.pick(False, True):
        table = p.let(f"{table}.clone()")
        p.do(
            f"{table}[{index}] = {rows}",
            f"{table}[[4, 0, 9]] = {rows}",
            f"{table}.index_copy_(0, {index}, {rows})",
        )
    else:
        table = p.let(f"{table}.index_copy(0, {index}, {rows})", f"{table}.index_put(({index},), {rows})")
    found = look_up(p, table, tokens)
    if p.pick(False, True):
        p.results.append(p.let(f"F.linear({found}.tanh(), {table})", f"{found}.tanh() @ {table}.T"))
        p.places = 2
    return found


def for_each_adapter(p, table, tokens, width):
    bank, shape = p.given("bank", 3, SIZE, width), p.inputs[tokens].shape
    ids = p.given("ids", shape[0], *[1] * (len(shape) - 1), dtype=torch.int64, low=-1, high=3)
    slots = p.let(f"{ids}.clamp(min=0)", ids)
    if p.pick(False, True):
        own = look_up(p, p.let(f"{bank}.flatten(0, 1)"), p.let(f"{slots}.clamp(min=0) * {SIZE} + {tokens}"))
    else:
        own = p.let(f"{bank}[{slots}, {tokens}]")
    return either(p, p.let(f"({ids} >= 0)[..., None]"), own, look_up(p, table, tokens))


def added_vocabulary(p, table, tokens, width):
    extra = p.given("extra", 4, width)
    p.inputs[tokens].high = SIZE + 4
    if p.pick(False, True):
        return look_up(p, p.let(f"torch.cat([{table}, {extra}])"), tokens)
    is_new = p.let(f"{tokens} >= {SIZE}")
    old = look_up(p, table, p.let(f"{tokens}.masked_fill({is_new}, 0)", f"{tokens}.clamp(max={SIZE - 1})"))
    new = look_up(p, extra, p.let(f"({tokens} - {SIZE}).clamp(min=0)"))
    return either(p, p.let(f"{is_new}.unsqueeze(-1)"), new, old)


def special_token(p, table, tokens, width):
    return either(p, p.let(f"({tokens} == 2)[..., None]"), p.given("row", width), look_up(p, table, tokens))


def placeholders(p, table, tokens, width):
    patches, text = p.given("patches", 40, width), look_up(p, table, tokens)
    mask = p.let(f"({tokens} > 8)[..., None]", f"({tokens} > 8).unsqueeze(-1).expand_as({text})")
    return p.let(f"{text}.masked_scatter({mask}, {patches})", f"{text}.masked_scatter_({mask}, {patches})")


def write(p):
    width, shape = p.pick(8, 5, 33), p.pick((7,), (3, 4), (1, 1), (2, 1, 3))
    tokens = p.given("tokens", *shape, dtype=p.pick(torch.int64, torch.int32), high=SIZE)
    kind = p.pick(replaced, for_each_adapter, added_vocabulary, special_token, placeholders)
    found = kind(p, p.given("table", SIZE, width), tokens, width)
    p.results.append(p.let(found, f"{found} * 3"))
