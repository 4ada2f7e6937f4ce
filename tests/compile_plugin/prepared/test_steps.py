"""`generate`'s steps: when they are recorded, when they skip Dynamo's checks, and what they leave out."""

import functools

import pytest
import torch
import torch.nn.functional as F
import transformers

import lora_fused
from graph_runs import calls_of, no_compile, recorded_steps
from lora_fused import _pieces
from lora_fused._prepared.steps import backends, recordings
from lora_fused._prepared.steps.attention import fold_query_groups
from lora_fused._prepared.steps.replay import _Replay
from peft_models import MIX, base_llama, layer, small, twins
from support import DEVICE, QUICK, assert_close, randint, randn

# On a GPU, Inductor and CUDA graphs are the point.
OPTIONS = {"strict": True} if DEVICE == "cuda" else QUICK
STEPS = 6  # after the prompt


@pytest.fixture
def recorded():
    with recorded_steps() as found:
        yield found


@pytest.fixture
def unchecked():
    with calls_of(_Replay, "__call__") as found:
        yield found


def lively(layers=1, **settings):
    return small(base=base_llama(layers, initializer_range=0.2), **settings)


def assert_same_generation(models, rows=5, length=6, own=lambda model: {}, **settings):
    mask = torch.ones(rows, length, dtype=torch.long, device=DEVICE)
    mask[0, :2] = 0
    settings = {"input_ids": randint(2, 131, rows, length), "attention_mask": mask, **settings}
    settings = {"adapter_names": MIX[:rows], "max_new_tokens": STEPS + 1, "output_logits": True, **settings}
    outputs = [model.generate(**settings, **own(model), return_dict_in_generate=True) for model in models]
    assert torch.equal(*(each.sequences for each in outputs))
    assert_close(*((each.logits, each.get("hidden_states", ())) for each in outputs), 1e-3)


@pytest.mark.slow
def test_recordings_outlast_calls_and_follow_the_weights(recorded, unchecked, monkeypatch):
    models = twins(lively(target_modules=["v_proj"], modules_to_save=["lm_head"]), options=OPTIONS)
    assert_same_generation(models)
    with no_compile():
        assert_same_generation(models, adapter_names=MIX[::-1])
        for model in models:
            layer(model).lora_B["a0"].weight.data = layer(model).lora_B["a0"].weight.data * -2
        assert_same_generation(models)
        assert (len(recorded), len(unchecked)) == (1, 3 * (STEPS - 2))

        monkeypatch.setattr(recordings, "_MOST_KEPT", 2)
        old = []  # so that no address is used again
        for _ in range(3):
            for model in models:
                head = model.get_base_model().lm_head.modules_to_save["a1"].weight
                old.append(head.data)
                head.data = head.data.flip(0)
            assert_same_generation(models)
    assert (len(recorded), len(models[0]._lora_fused.runner._recordings._kept)) == (4, 2)


@pytest.mark.slow
def test_each_size_is_recorded_once_and_alike_layers_are_lowered_once(recorded):
    models = twins(lively(4), options=OPTIONS)
    sizes = [(5, 6), (3, 70), (4, 6), (3, 150)]
    with lora_fused.capture() as report, calls_of(_pieces._Piece, "as_module") as lowered:
        for rows, length in sizes:
            assert_same_generation(models, rows, length)
    assert (len(report.graphs), len(lowered)) == (4, 4 * 3)  # the embedding, a layer, and the head
    for rows, length in sizes:  # the cache's memory has stopped growing
        assert_same_generation(models, rows, length)
    before = len(recorded)
    with no_compile():
        for rows, length in sizes:
            assert_same_generation(models, rows, length + 1)
    assert len(recorded) == before


@pytest.mark.slow
def test_users_code_between_steps_keeps_the_checks_and_the_recording(recorded, unchecked):
    models = twins(lively(), options=OPTIONS)

    def move_a_weight(model):
        norm = model.get_base_model().model.norm.weight
        kept.append(norm.data)
        norm.data = norm.data.roll(1) * torch.linspace(0.5, 1.5, len(norm), device=DEVICE)

    def processor(model):
        def process(tokens, scores):
            if tokens.shape[1] == 10:
                move_a_weight(model)
            return scores

        return {"logits_processor": [process]}

    def own_preparation(model):
        plain = model.base_model_prepare_inputs_for_generation

        @functools.wraps(plain)
        def prepare(tokens, *args, **kwargs):
            if tokens.shape[1] == 10:
                move_a_weight(model)
            return plain(tokens, *args, **kwargs)

        model.base_model_prepare_inputs_for_generation = prepare
        return {}

    kept = []
    assert_same_generation(models, own=processor)
    assert (len(recorded), len(unchecked)) == (2, 0)
    assert_same_generation(models, own=own_preparation)
    assert not unchecked


class Decoder:
    def decode(self, tokens, **settings):
        return " ".join(map(str, tokens))


@pytest.mark.slow
def test_transformers_own_streamer_and_hidden_states(recorded, unchecked):
    models, streamers = twins(lively(), options=OPTIONS), []

    def streamed(_):
        streamers.append(transformers.TextIteratorStreamer(Decoder()))
        return {"streamer": streamers[-1]}

    assert_same_generation(models, rows=1, own=streamed)
    assert (len(recorded), len(unchecked)) == (1, STEPS - 2)
    assert "".join(streamers[0]) == "".join(streamers[1])
    assert_same_generation(models, output_hidden_states=True)


class Logging(torch.nn.Module):
    def __init__(self, inner, how):
        super().__init__()
        self.inner, self.how, self.log = inner, how, []

    def forward(self, x):
        out = self.inner(x)
        self.how(self.log, out)
        return out


def append(log, out):
    log.append(out)


@pytest.mark.slow
@pytest.mark.parametrize("how", [append, torch.compiler.disable(append)], ids=["traced", "untraced"])
def test_a_step_that_does_more_than_its_graph_is_always_run(how, unchecked):
    plain = lively()
    plain.get_base_model().lm_head = Logging(plain.get_base_model().lm_head, how)
    models = twins(plain, options=QUICK)
    assert_same_generation(models)
    assert_close(*(model.get_base_model().lm_head.log for model in models), 1e-3)
    assert not unchecked


@pytest.mark.slow
def test_a_cache_whose_tensors_are_replaced_between_steps(recorded, unchecked):
    models = twins(lively(), options=OPTIONS)
    name = (
        "cache" if hasattr(transformers.generation.GenerateDecoderOnlyOutput, "cache") else "past_key_values"
    )

    def own_cache(model):
        return {name: transformers.StaticCache(model.config, max_cache_len=16)}

    assert_same_generation(models, own=own_cache, num_beams=2)
    assert not unchecked


def traced(function, inputs, look):
    """The function's result, and what `look` gives for its graph, which it may change."""
    seen = []

    def backend(graph, _):
        seen.append(look(graph))
        return graph.forward

    with torch.no_grad(), torch._dynamo.config.patch(capture_scalar_outputs=True):
        return torch.compile(function, backend=backend, fullgraph=True)(*inputs), seen[0]


def repeated(x, times=3):
    rows, heads, length, width = x.shape
    return x[:, :, None, :, :].expand(rows, heads, times, length, width).reshape(rows, -1, length, width)


def tiled(x):
    return x[:, None, :, :, :].expand(-1, 3, -1, -1, -1).reshape(len(x), -1, *x.shape[2:])


def overwritten(x):
    copy = repeated(x)
    x.zero_()
    return copy


@pytest.mark.parametrize(
    ("repeat", "tokens", "mask_heads", "causal", "folds"),
    [
        (repeated, 1, 1, False, True),
        (repeated, 1, 6, False, True),
        (repeated, 1, None, False, True),
        (repeated, 1, None, True, False),
        (repeated, 2, 1, False, False),
        (tiled, 1, 1, False, False),
        (overwritten, 1, 1, False, False),
    ],
)
def test_attention_reads_the_cache_once_for_each_group(repeat, tokens, mask_heads, causal, folds):
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, repeat(k), repeat(v), mask, is_causal=causal, scale=0.3)

    def fold(graph):
        fold_query_groups(graph)
        return not graph.graph.find_nodes(op="call_method", target="expand")

    q, k, v = randn(2, 6, tokens, 8), randn(2, 2, 5, 8), randn(2, 2, 5, 16)
    mask = mask_heads and randn(2, mask_heads, tokens, 5)
    got, was_folded = traced(attend, (q, k.clone(), v.clone(), mask), fold)
    assert_close(got, attend(q, k, v, mask))
    assert was_folded == folds


def by_mask(x):
    x[x > 0] = 1
    return x


@pytest.mark.parametrize(
    ("function", "is_recorded"),
    [
        (lambda x: x.index_copy(0, x.argmax()[None], x[:1]), True),
        (lambda x: x + torch.ones(2, device="meta" if DEVICE == "cpu" else "cpu").numel(), False),
        (lambda x: x + x.argmax().item(), False),
        (by_mask, False),
    ],
    ids=["plain", "another device", "item", "mask"],
)
def test_only_the_devices_own_work_is_recorded(function, is_recorded, recorded):
    assert (traced(function, [randn(4)], backends.device_to_record_on)[1] is not None) == is_recorded
