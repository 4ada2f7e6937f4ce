"""The checks that other tests lean on can fail."""

import pytest
import torch

from graph_runs import no_compile, recordings
from peft_models import llama, prompt, twins
from support import QUICK, on_cpu_only, randn

pytestmark = pytest.mark.usefixtures("no_grad")


def test_no_compile_fails_on_a_new_graph():
    double = torch.compile(lambda x: x * 2, backend="lora_fused", options=QUICK)
    with pytest.raises(AssertionError, match="it compiled"), no_compile():
        double(randn(2))


def test_no_compile_fails_once_dynamo_has_given_up():
    double = torch.compile(lambda x: x * 2, backend="lora_fused", options=QUICK)
    with torch._dynamo.config.patch(recompile_limit=1):
        double(randn(2)), double(randn(2, 2))
        with pytest.raises(AssertionError, match="no compiled graph ran"), no_compile():
            double(randn(2, 2))


def test_no_compile_fails_on_one_eager_call_among_compiled_ones():
    fast, _ = twins(llama(target_modules=["v_proj"]))
    fast(**prompt())
    with pytest.raises(AssertionError, match="a call ran no compiled graph"), no_compile():
        fast(**prompt())
        with torch.compiler.set_stance("force_eager"):
            fast(**prompt())


@on_cpu_only
def test_recordings_counts_a_weight_that_moves():
    layer = torch.nn.Linear(2, 2)
    fast = torch.compile(layer, backend="lora_fused", options=QUICK)
    with recordings() as count:
        fast(randn(2)), fast(randn(2))
        assert count() == 1
        layer.weight.data = layer.weight.data.clone()
        fast(randn(2))
        assert count() == 2
