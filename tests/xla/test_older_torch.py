"""The CPU backend on torch 2.9, the oldest supported, which only torch_xla's environment has."""

import pytest
import torch

from peft_models import MIX, assert_same_logits, llama, twins
from support import compare
from tests.kernels import test_bgmv, test_embedding, test_merge
from tests.xla.test_backend import SPELLINGS
from xla_support import STRICT


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", ["lora-siblings", "embedding-tied_head", "merge-chain"])
def test_the_cpu_backend_on_this_older_torch(name, dynamic):
    assert torch.__version__.startswith("2.9")
    lower = "inductor" if name == "lora-siblings" else "aot_eager"
    options = {**STRICT, "lower": lower}
    report = compare(*SPELLINGS[name], grad=lower != "inductor", options=options, dynamic=dynamic)
    assert report.counts[name.split("-")[0]]


@torch.no_grad()
def test_a_kept_state_dict_still_reaches_the_weights_on_this_older_torch():
    models = twins(llama((4, 8, 3), target_modules=["v_proj"]))
    kept = [model.state_dict() for model in models]
    for _ in range(3):
        for tensor in (tensor for state in kept for tensor in state.values()):
            tensor.mul_(1.5)
        assert_same_logits(*models, adapter_names=MIX)


def test_the_ops_compile_whole_on_this_older_torch():
    for family in (test_bgmv, test_embedding, test_merge):
        family.test_the_ops_compile_whole()
