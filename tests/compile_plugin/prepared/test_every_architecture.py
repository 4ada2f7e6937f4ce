"""`generate` gives plain PEFT's logits on every architecture, whichever cache it then uses.

The steps run eagerly here: what is on trial is the cache, and compiling them all would take an hour.
"""

import copy

import pytest
import torch

import lora_fused
from peft_models import adapted, alone, logits, mixture
from support import LENIENT, assert_close, randint
from tiny_architectures import ARCHITECTURES, build, has_experts, linear_layers

SETTINGS = {"max_new_tokens": 5, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_generate(name):
    if (base := build(name)) is None:
        pytest.skip("it cannot be built tiny")
    tokens = randint(2, 100, 2, 7)
    full = torch.ones_like(tokens)
    padded = full.clone()
    padded[0, :2] = 0
    batches = [{"input_ids": tokens * mask, "attention_mask": mask} for mask in (full, padded)]
    try:
        plain = adapted(base, (4,), target_modules=linear_layers(base)[-6:])
        wanted = [plain.generate(**batch, **SETTINGS).logits for batch in batches]
    except Exception as error:
        pytest.skip(f"plain PEFT fails: {error}")
    fast = lora_fused.compile(copy.deepcopy(plain), options=LENIENT)
    with torch.compiler.set_stance("force_eager"):
        assert_close([fast.generate(**batch, **SETTINGS).logits for batch in batches], wanted, 1e-3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if has_experts(name)])
def test_a_mix_of_adapted_experts(name):
    try:
        plain = mixture(name, (4, 3))
        rows = [logits(alone(plain, adapter))[i] for i, adapter in enumerate(["a1", "__base__", "a0"])]
    except Exception as error:
        pytest.skip(f"plain PEFT fails: {error}")
    fast, mix = lora_fused.prepare(plain), ["a1", "__base__", "a0", "a0", "a0"]
    if name.startswith("Kolibri1"):  # on a GPU its router multiplies by the transposed weight
        with pytest.raises(ValueError, match="other than as the weight"):
            logits(fast, mix)
    else:
        assert_close(logits(fast, mix)[:3], torch.stack(rows), 1e-3)
