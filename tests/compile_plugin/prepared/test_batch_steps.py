"""Continuous batching under transformers' CUDA graphs, and compiled."""

import copy
import itertools
import threading
import time

import pytest
import torch
import transformers

import lora_fused
from batching import NAMES, STEPS, continuation, lively, prompts, recorded_batches, results, serving, settings
from graph_runs import calls_of, no_compile
from lora_fused import _pieces
from lora_fused._compat import cuda_graphs, dynamo
from lora_fused._compat.batch_step import Step
from lora_fused._prepared.call.runner import Runner
from lora_fused_kernels.lora.table import B
from peft_models import base_llama, layer, mixture, small, twins
from support import DEVICE, QUICK, fused_calls, needs_gpu, needs_named_requests

pytestmark = [needs_named_requests, pytest.mark.filterwarnings("ignore:lora_fused. (continuous|the room)")]
GRAPHS = {"use_cuda_graph": True, "q_padding_interval_size": 8, "kv_padding_interval_size": 128}
MODES = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
# On a GPU, Inductor is the point.
OPTIONS = {"strict": True} if DEVICE == "cuda" else QUICK


@pytest.fixture
def graphs():
    with recorded_batches() as found:
        yield found


def assert_served(manager, plain, names, lengths=(5, 12, 3, 9)):
    inputs = prompts(*lengths[: len(names)])
    want = [continuation(plain, *pair) for pair in zip(names, inputs, strict=True)]
    with manager.pause():  # so that equal lengths give equal steps
        ids = [manager.add_request(own, adapter_name=name) for name, own in zip(names, inputs, strict=True)]
    assert results(manager, len(ids)) == dict(zip(ids, want, strict=True))


MODELS = {
    "linear": lambda: lively(layers=1),
    "saved head": lambda: lively(layers=1, target_modules=["embed_tokens"], modules_to_save=["lm_head"]),
    "dora": lambda: lively(layers=1, use_dora=True),
    "experts": mixture,
}


@pytest.mark.parametrize(("kind", "is_async"), [*((kind, True) for kind in MODELS), ("linear", False)])
def test_replays_follow_the_mix_and_the_weights(kind, is_async, graphs):
    if kind == "experts" and DEVICE == "cuda":
        pytest.skip("in float32, transformers' own experts wait for the host")
    models, (recorded, replayed) = twins(MODELS[kind]()), graphs
    with serving(models[0], use_async_batching=is_async, **GRAPHS) as manager:
        assert_served(manager, models[1], NAMES)
        assert_served(manager, models[1], NAMES[::-1])
        before = len(replayed)
        for model in models:
            for key, weight in model.named_parameters():
                if ".a1" in key and "_A" not in key:
                    weight.data.neg_()
        assert_served(manager, models[1], ["a2", "a1", "a1", "a0"])
    assert recorded and len(replayed) - before >= STEPS - 1


@MODES
def test_changes_while_it_serves(is_async, graphs, tmp_path):
    models, recorded = twins(lively(layers=1, target_modules=["v_proj"]), max_adapters=4), graphs[0]
    for name, rank, targets in (("like", 2, ["v_proj"]), ("wide", 24, ["v_proj"]), ("other", 2, ["up_proj"])):
        lively((rank,), layers=1, target_modules=targets).save_pretrained(tmp_path / name)

    def loading(name):
        return lambda model: model.load_adapter(tmp_path / name / "a0", name)

    def move(weight):
        weight.data = weight.data.flip(0)

    changes = [  # each with the adapter that shows it, and whether the graphs outlast it
        (lambda model: layer(model).set_scale("a1", -3), "a1", True),
        (lambda model: move(layer(model).lora_B["a1"].weight), "a1", True),
        (loading("like"), "like", True),
        (lambda model: model.delete_adapter("a2"), "like", True),
        (loading("wide"), "wide", False),
        (loading("other"), "other", False),
        (lambda model: move(layer(model).base_layer.weight), "a1", False),
    ]
    with serving(models[0], use_async_batching=is_async, **GRAPHS) as manager:
        for _ in range(3 + is_async):
            assert_served(manager, models[1], ["a1", "a0"], (3, 4))
        for change, name, outlast in changes:
            before = len(recorded)
            with manager.pause():
                for model in models:
                    change(model)
            assert_served(manager, models[1], ["a0", name], (3, 4))
            # The two sets of buffers take turns, so there a size may be new to one.
            assert (len(recorded) == before) == outlast or (is_async and outlast)


@pytest.mark.parametrize("use_dora", [False, True])
def test_a_write_during_a_step_is_not_lost(use_dora, monkeypatch):
    plain = lively(layers=2, use_dora=use_dora)
    fast = lora_fused.prepare(copy.deepcopy(plain))
    (prompt,), steps, run = prompts(14), itertools.count(), Step.run_through

    def write(model):
        for name, weight in model.named_parameters():
            if "lora_B.a1" in name:
                weight.data.mul_(-3)

    def run_and_write(*args):
        run(*args)
        if next(steps) == 2:
            write(fast)

    monkeypatch.setattr(Step, "run_through", run_and_write)
    write(plain)
    with serving(fast, allow_block_sharing=True) as manager:
        for _ in range(2):
            manager.add_request(prompt, adapter_name="a1")
            (tokens,) = results(manager, 1).values()
    assert tokens == continuation(plain, "a1", prompt)


@pytest.mark.parametrize("how", ["in a pause", "for a new request", "unannounced"])
def test_when_a_swap_reaches_running_requests(how, monkeypatch):
    fast, (prompt,), steps = lora_fused.prepare(lively(layers=1)), prompts(2), []
    weights = [layer(fast).lora_B[name].weight for name in ("a0", "a1", "a2")]
    run = Step.run_through

    def swap():
        for weight in weights:
            weight.data = -weight.data

    def pause_and_swap():
        with manager.pause():
            swap()

    def run_and_look(*args):
        table = layer(fast)._lora_fused.operands.adapters.table
        steps.append(sum(weight.data_ptr() in table[:, B].tolist() for weight in weights))
        run(*args)
        if len(steps) == 2 and how == "in a pause":
            threading.Thread(target=pause_and_swap).start()
            while not manager.background_thread_status.is_pause_requested():
                time.sleep(0.001)
        elif len(steps) == 2:
            swap()
            manager.add_requests([prompt] * len(later), adapter_names=later or None)

    later = ["a0", "a1", "a2"] * (how == "for a new request")
    monkeypatch.setattr(Step, "run_through", run_and_look)
    with serving(fast, allow_block_sharing=False) as manager:
        with manager.pause():
            manager.add_requests([prompt] * 3, adapter_names=["a0", "a1", "a2"])
        results(manager, 3 + len(later))
    assert steps[2:5] == ([1, 2, 3] if how == "unannounced" else [3, 3, 3])


def test_stacks_weights_and_the_active_adapters(graphs):
    fast, plain = twins(lively(layers=1))
    plain.add_weighted_adapter(["a0", "a1"], [0.5, -1.0], "both", combination_type="cat")
    plain.add_weighted_adapter(["a2"], [2.0], "twice", combination_type="cat")
    items = {"a1": "a1", "both": {"a0": 0.5, "a1": -1.0}, "twice": {"a2": 2.0}}
    with serving(fast, **GRAPHS) as manager:
        for (name, item), prompt in zip(items.items(), prompts(5, 5, 5), strict=True):
            want = continuation(plain, name, prompt)
            manager.add_request(prompt, adapter_name=item)
            assert [*results(manager, 1).values()] == [want]
        for name in ("a0", "a2"):
            for model in (fast, plain):
                model.set_adapter(name)
            before = len(graphs[1])
            assert_served(manager, plain, [None])
            assert len(graphs[1]) > before


@pytest.mark.parametrize("hooked", ["model.norm", "model.layers.0.self_attn.v_proj.lora_B.a1"])
def test_hooks_are_never_recorded(hooked, graphs):
    models = twins(lively(layers=1), options={"lower": "aot_eager"})
    with serving(models[0], **GRAPHS) as manager:
        assert_served(manager, models[1], NAMES[:2])
        for model in models:
            model.get_base_model().get_submodule(hooked).register_forward_hook(lambda *args: -args[2])
        before = len(graphs[1])
        with pytest.warns(UserWarning, match="neither compiles nor records"):
            assert_served(manager, models[1], NAMES[:2])
    assert len(graphs[1]) == before > 0


@pytest.mark.slow
def test_compiled_steps_settle_and_lower_alike_layers_once(graphs):
    fast, plain = twins(lively(layers=4), options=OPTIONS)
    with serving(fast, compiles=True, use_async_batching=True, **GRAPHS) as manager:
        with lora_fused.capture() as report, calls_of(_pieces._Piece, "as_module") as lowered:
            assert_served(manager, plain, NAMES)
            assert_served(manager, plain, NAMES[:1])
        assert (len(report.graphs), len(lowered)) == (2, 2 * 3)  # for one token, and for any other number
        with no_compile():
            assert_served(manager, plain, NAMES[::-1], (40, 31, 52, 30))
            assert_served(manager, plain, NAMES[1:], (2, 1, 3))
    assert graphs[1]


@pytest.mark.slow
def test_transformers_compile_settings_and_sliding_windows():
    config = transformers.Qwen3Config(
        vocab_size=131, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4,
        num_key_value_heads=2, head_dim=8, initializer_range=0.2, use_sliding_window=True, sliding_window=8,
        max_window_layers=1,
    )  # fmt: skip
    plain, inputs = small(base=transformers.Qwen3ForCausalLM(config)), prompts(5, 14, 2, 3)
    fast = lora_fused.prepare(copy.deepcopy(plain))
    asked = transformers.CompileConfig(mode="default", dynamic=True)
    with lora_fused.capture() as report:
        got = fast.generate_batch(
            inputs, adapter_names=NAMES, **settings(compiles=True, varlen_compile_config=asked)
        )
    want = [continuation(plain, *pair) for pair in zip(NAMES, inputs, strict=True)]
    assert [each.generated_tokens for each in got.values()] == want
    assert fused_calls(report)


@MODES
@needs_gpu
def test_half_precision_with_many_tokens_and_a_kept_manager(is_async, graphs):
    """Long prompts take other kernels, and between calls cuBLAS's workspace is freed, as by any recording."""
    base = base_llama(3, torch.bfloat16, hidden_size=512, intermediate_size=1024, initializer_range=0.05)
    fast, plain = twins(small((16, 8, 16), base, target_modules="all-linear"), options=OPTIONS)
    paging = {**GRAPHS, "page_size": 64, "max_batch_tokens": 1024, "q_padding_interval_size": 512}
    given = settings(
        compiles=True, use_async_batching=is_async, **paging | {"kv_padding_interval_size": 4096}
    )
    for turn in range(4):
        names, inputs = (NAMES * 3)[turn:][:8], prompts(*[300, 40, 7, 500] * 2)
        got = fast.generate_batch(inputs, adapter_names=names, persistent_manager=True, **given)
        for name, prompt, result in zip(names, inputs, got.values(), strict=True):
            tokens = torch.tensor([prompt + result.generated_tokens], device=DEVICE)
            logits = plain(input_ids=tokens[:, :-1], adapter_names=[name]).logits[0, -STEPS:].float()
            best, ours = logits.amax(1), logits.gather(1, tokens[0, -STEPS:, None])[:, 0]
            assert len(result.generated_tokens) == STEPS
            assert (best - ours).sum() < 0.05 * (best - logits.mean(1)).sum()  # there are near ties
        with cuda_graphs.safe_to_record():
            torch.cuda.empty_cache()
    assert graphs[1]


def test_a_trace_that_another_thread_spoils_ends_no_request(monkeypatch):
    def run(*_):
        raise AssertionError(f"{dynamo.SPOILED} it was created.")

    monkeypatch.setattr(Runner, "run", run)
    fast, plain = twins(lively(layers=1))
    with serving(fast, compiles=True) as manager:
        assert_served(manager, plain, NAMES[:2])
