"""Random programs against eager. EXAMPLES=10000 runs that many, and SEED picks others."""

import os

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

import lora_fused
from lora_fused._backend import rewrite_and_lower
from lora_fused._options import parse_options
from programs import embedding, lora, merge
from programs.program import Program
from support import QUICK, repeatable

FAMILIES = {"lora": lora, "embedding": embedding, "merge": merge}
TOLERANCES = {torch.float32: 2e-4, torch.bfloat16: 8e-2, torch.float16: 1e-2}
OPTIONS = QUICK | {"verify": True}


@st.composite
def programs(draw, family):
    program = Program(draw, draw(st.sampled_from([torch.float32, *TOLERANCES])))
    FAMILIES[family].write(program)
    for _ in range(draw(st.sampled_from([0, 1, 1, 2, 3]))):
        program.disturb()
    return program


def unlowered(graph, inputs):
    """Three times as quick as lowering, which only some examples need."""
    return rewrite_and_lower(graph, parse_options(None, OPTIONS), lambda: graph.forward)[0]


def observe(function, program, seed, trains):
    """The results, the inputs as the call left them, and the gradients."""
    leaves = program.arguments(seed)
    floats = [leaf.requires_grad_(trains) for leaf in leaves if leaf.is_floating_point()]
    own = {id(leaf): leaf.clone() if trains else leaf for leaf in leaves}  # a leaf cannot be written to
    inputs = [own[id(leaf)] for leaf in leaves]
    seen = [*function(*inputs), *inputs]
    if trains:
        ramps = (
            torch.arange(t.numel(), device=t.device).view(t.shape).cos() * t for t in seen if t.requires_grad
        )
        seen += torch.autograd.grad(sum(ramp.sum() for ramp in ramps), floats, materialize_grads=True)
    return [tensor.detach() for tensor in seen]


def assert_same(got, want, tolerance):
    for mine, theirs in zip(got, want, strict=True):
        assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype)
        mine, theirs = (each[theirs.isfinite()].double() for each in (mine, theirs))
        scale = max([1, *theirs.abs().tolist()])
        torch.testing.assert_close(mine, theirs, rtol=0, atol=tolerance * scale)


def check(family, program, trains, lowers, dynamic):
    if program.dtype != torch.float32 and any(kink in program.source for kink in (".abs()", "max=0.7")):
        trains = False  # eager's own rounding may land on the other side of the kink
    try:
        wanted = [observe(program.function(), program, seed, trains) for seed in (0, 1)]
    except (RuntimeError, IndexError, TypeError):
        assert not program.places, "an undisturbed program must run"
        hypothesis.reject()
    rounds = "bfloat16()" in program.source  # a last bit may then decide a rounding
    tolerance = TOLERANCES[torch.bfloat16 if rounds else program.dtype]

    def run(**settings):
        torch.compiler.reset()
        fast = torch.compile(program.function(), dynamic=dynamic, **settings)
        for seed, want in enumerate(wanted):
            assert_same(observe(fast, program, seed, trains), want, tolerance)

    try:
        with lora_fused.capture() as report:
            run(**({"backend": "lora_fused", "options": OPTIONS} if lowers else {"backend": unlowered}))
    except Exception:
        try:
            run(backend="aot_eager" if lowers else "eager")
        except Exception:
            hypothesis.reject()  # torch gets it wrong without us
        raise
    assert report.counts[family] >= program.places, report


@pytest.mark.parametrize("family", FAMILIES)
def test_random_programs(family):
    rarely = st.sampled_from([False] * 5 + [True])
    settings, seed = repeatable(max_examples=-(-int(os.environ.get("EXAMPLES", "36")) // len(FAMILIES)))

    @seed
    @settings
    @hypothesis.given(programs(family), st.booleans(), rarely, rarely)
    def test(program, trains, lowers, dynamic):
        check(family, program, trains, lowers, dynamic)

    test()
