import torch


def pair(p, first, second, two):
    (va, sa), (vb, sb) = first, second
    exp, log, rate = f"exp{two}", f"log{two}", " * math.log(2)" * bool(two)
    form = p.pick("divide last", "divide first", "logaddexp", "sigmoid", "lerp")
    if form.startswith("divide"):
        top = p.let(f"torch.maximum({sa}, {sb})", f"torch.max({sb}, {sa})", f"{sa}.maximum({sb}).detach()")
        wa, wb = (
            p.let(f"({s} - {top}).{exp}()", f"({s} - {top}).{exp}_()", f"torch.exp(({s} - {top}){rate})")
            for s in (sa, sb)
        )
        total = p.let(f"{wa} + {wb}", f"{wa}.clone().add_({wb})")
        s = p.let(f"{top} + {total}.{log}()")
        if form == "divide first":
            wa, wb = (p.let(f"{w} / {total}", f"{w} * {total}.reciprocal()") for w in (wa, wb))
    else:
        s = p.let(f"torch.logaddexp{two}({sa}, {sb})")
        if form == "logaddexp":
            wa, wb = (p.let(f"({own} - {s}).{exp}()") for own in (sa, sb))
        else:
            wb = p.let(f"torch.sigmoid(({sb} - {sa}){rate})", f"1 / (1 + ({sa} - {sb}).{exp}())")
            if form == "lerp":
                return p.let(
                    f"{va}.lerp({vb}, {wb}[..., None])", f"{va} - {wb}[..., None] * ({va} - {vb})"
                ), s
            wa = p.let(f"1 - {wb}")
    a, b = (p.let(f"{v} * {w}[..., None]", f"{w}.unsqueeze(-1) * {v}") for v, w in ((va, wa), (vb, wb)))
    v = p.let(f"{a} + {b}", f"{b} + {a}", f"{a}.add_({b})")
    return (p.let(f"{v} / {total}[..., None]") if form == "divide last" else v), s


def state(p, rows, width, inner):
    v = p.let(f"{p.given('v', *rows, width)}.to({inner})")
    if len(rows) == 2 and p.pick(False, True):
        return v, p.let(f"{p.given('s', *rows[::-1], dtype=inner, scale=2)}.T")
    return v, p.given("s", *rows, dtype=inner, scale=2)


def stacked(p, rows, width, inner):
    axis = p.pick(*range(len(rows) + 1))
    v, s = state(p, (*rows[:axis], p.pick(3, 2, 9), *rows[axis:]), width, inner)
    if p.pick(False, True):
        shares, total = p.let(f"{s}.softmax({axis})"), p.let(f"{s}.logsumexp({axis})")
    else:
        top = p.let(f"{s}.amax({axis}, keepdim=True)", f"{s}.max({axis}, keepdim=True).values")
        weights = p.let(f"({s} - {top}).exp()")
        summed = p.let(f"{weights}.sum({axis}, keepdim=True)")
        shares, total = p.let(f"{weights} / {summed}"), p.let(f"({top} + {summed}.log()).squeeze({axis})")
    axes = "abc"[: len(rows) + 1]
    equation = f"{axes},{axes}d->{axes.replace(axes[axis], '')}d"
    return p.let(
        f"({v} * {shares}[..., None]).sum({axis})", f"torch.einsum('{equation}', {shares}, {v})"
    ), total


def ragged(p, rows, width, inner):
    v, s = state(p, (9, 2), width, inner)
    owners = p.let(f"{p.given('order', 9, dtype=torch.int64, high=9, is_unique=True)} % 4")
    low = p.let(f"{s}.new_full((4, 2), -math.inf)")
    top = p.let(f"{low}.scatter_reduce(0, {owners}[:, None].expand(9, 2), {s}.detach(), 'amax')")
    own_top = p.let(
        f"{top}[{owners}]",
        f"{top}.gather(0, {owners}[:, None].expand_as({s}))",
        f"{top}.take_along_dim({owners}[:, None], 0)",
    )
    weights = p.let(f"({s} - {own_top}).exp()")
    add = p.pick("index_add", "index_add_")
    total = p.let(f"{s}.new_zeros(4, 2).{add}(0, {owners}, {weights})")
    summed = p.let(f"{v}.new_zeros(4, *{v}.shape[1:]).{add}(0, {owners}, {v} * {weights}[..., None])")
    return p.let(f"{summed} / {total}[..., None]"), p.let(f"{top} + {total}.log()")


def write(p):
    rows, width = p.pick((5, 3), (4,), (1, 2), (3, 3)), p.pick(8, 3, 24)
    inner = torch.promote_types(p.dtype, torch.float32)
    if kind := p.pick(None, stacked, ragged, None):
        v, s = kind(p, rows, width, inner)
    else:
        two, (v, s) = p.pick("", "2"), state(p, rows, width, inner)
        for _ in range(p.pick(1, 2, 3)):
            v, s = pair(p, (v, s), state(p, rows, width, inner), two)
    p.results += [p.let(f"{v}.to({p.dtype})"), *p.pick([s], [])]
