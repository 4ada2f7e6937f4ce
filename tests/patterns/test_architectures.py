"""On real architectures no rule raises or changes a result.

A few unusual ones run by default. ARCHITECTURES=all runs every one, and takes about half an hour.
"""

import os

import pytest
import torch

import lora_fused
from lora_fused._backend import rewrite_and_lower
from lora_fused._options import parse_options
from peft_models import adapted
from support import assert_close, randint
from tiny_architectures import ARCHITECTURES, build, linear_layers

UNUSUAL = ["BambaForCausalLM", "DeepseekV3ForCausalLM", "GptOssForCausalLM"]
SETTINGS = {"max_new_tokens": 2, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}


def unlowered(graph, inputs):
    return rewrite_and_lower(graph, parse_options(None, {"strict": True}), lambda: graph.forward)[0]


def logits(model, tokens, backend=None):
    """Of a prompt and of one further step."""
    base = model.get_base_model()
    if backend:
        torch.compiler.reset()
        base.forward = torch.compile(type(base).forward.__get__(base), backend=backend, dynamic=False)
    return model.generate(input_ids=tokens, attention_mask=torch.ones_like(tokens), **SETTINGS).logits


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ARCHITECTURES if os.environ.get("ARCHITECTURES") == "all" else UNUSUAL)
def test_the_pass(name):
    if (base := build(name)) is None:
        pytest.skip("it cannot be built tiny")
    tokens = randint(2, 100, 2, 7)
    try:
        model = adapted(base, (4,), target_modules=linear_layers(base)[-6:])
        wanted = logits(model, tokens)
    except Exception as error:
        pytest.skip(f"plain PEFT fails: {error}")
    try:
        with lora_fused.capture() as report:
            assert_close(logits(model, tokens, unlowered), wanted, 1e-3)
    except Exception:
        try:
            assert_close(logits(model, tokens, "eager"), wanted, 1e-3)
        except Exception as error:
            pytest.skip(f"Dynamo fails without us: {type(error).__name__}")
        raise
    if name in UNUSUAL:  # and the model's own layers are not taken for near misses
        assert report.counts["lora"] and not [each for each in report.declined if each.node], report
