"""The JAX forms of a multi-LoRA product, against float64. The Pallas kernels run in interpret mode."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

from lora_fused_kernels.lora.xla import forms, products
from lora_fused_kernels.lora.xla.pallas import PALLAS

FORMS = {"gather": forms.GATHER, "one_hot": forms.ONE_HOT, "grouped": forms.GROUPED, "pallas": PALLAS}
COUNT = 5


def draw(tokens, row_length, inputs, outputs):
    """The last adapter is never used."""
    random = np.random.default_rng(0)
    x, grad, bank = map(
        random.standard_normal, [(tokens, inputs), (tokens, outputs), (COUNT, outputs, inputs)]
    )
    slots = random.permutation(tokens // row_length) % COUNT - 1
    return x, grad, bank, slots, slots.repeat(row_length)


def run(form, x, grad, bank, slots):
    def both(x, grad, bank, slots):
        return form.product(x, bank, slots), form.gradient(grad, x, slots, COUNT)

    return jax.jit(both)(*map(jnp.float32, (x, grad, bank)), jnp.int32(slots))


@pytest.mark.parametrize("sizes", [(129, 1, 65, 3), (36, 4, 12, 2304)], ids=["shrink", "expand"])
@pytest.mark.parametrize("name", FORMS)
def test_results_and_that_a_nan_stays_where_it_belongs(name, sizes):
    x, grad, bank, slots, by_token = draw(*sizes)
    for spoilt in (False, True):
        if spoilt:
            bank[1, 0, 0] = bank[-1] = x[by_token == -1] = grad[by_token == -1] = np.nan
            x[np.argmax(by_token == 2), 1] = grad[np.argmax(by_token == 3), 2] = np.nan
        product = np.where(by_token[:, None] < 0, 0, np.einsum("ti,toi->to", x, bank[by_token]))
        gradient = [grad[by_token == slot].T @ x[by_token == slot] for slot in range(COUNT)]
        for got, want in zip(run(FORMS[name], x, grad, bank, slots), (product, gradient), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["grouped", "pallas"])
def test_no_token_has_an_adapter(name):
    x, grad, bank, slots, _ = draw(20, 1, 8, 4)
    assert not any(each.any() for each in run(FORMS[name], x, grad, bank, np.full_like(slots, -1)))


def test_the_shape_chooses_and_pallas_is_opt_in(monkeypatch):
    shapes = [(256, 256, 4), (256, 256, 64), (256, 4, 64)]

    def chosen():
        return [products.choose(*shape, 16, 1024) for shape in shapes]

    assert chosen() == [forms.ONE_HOT, forms.GROUPED, forms.GATHER]
    monkeypatch.setenv("LORA_FUSED_PALLAS", "1")
    assert chosen() == [PALLAS] * 3


@pytest.mark.parametrize(("tokens", "dtype"), [(32, jnp.bfloat16), (8192, jnp.bfloat16), (256, jnp.float32)])
@pytest.mark.parametrize(("inputs", "outputs"), [(4096, 1024), (4096, 14336), (14336, 4096)])
def test_pallas_lowers_for_a_tpu_at_llama_sizes(inputs, outputs, tokens, dtype, monkeypatch):
    monkeypatch.setenv("LORA_FUSED_PALLAS", "1")

    def loss(x, a, b, slots):
        return products.multiply(products.multiply(x, a, slots, dtype), b, slots, dtype).sum()

    shapes = [(tokens, inputs), (8, 16, inputs), (8, outputs, 16)]
    operands = [*(jax.ShapeDtypeStruct(s, dtype) for s in shapes), jax.ShapeDtypeStruct((tokens,), jnp.int32)]
    exported = export.export(jax.jit(jax.value_and_grad(loss, (0, 1, 2))), platforms=["tpu"])(*operands)
    assert exported.mlir_module().count("@tpu_custom_call") == 6
