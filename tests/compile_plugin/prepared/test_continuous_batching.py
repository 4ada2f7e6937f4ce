"""An adapter for each request, on transformers' own scheduler."""

import os
import random
import time

import pytest
import torch
import transformers

import lora_fused
from batching import NAMES, STEPS, continuation, lively, prompts, recorded_batches, results, serving, settings
from peft_models import mixture, twins
from support import DEVICE, needs_named_requests

pytestmark = [needs_named_requests, pytest.mark.filterwarnings("ignore:lora_fused. continuous batching")]

MODELS = {
    "linear": lively,
    "saved head": lambda: lively(target_modules=["q_proj"], modules_to_save=["lm_head"]),
    "dora": lambda: lively(use_dora=True),
    "experts": mixture,
}


@pytest.mark.parametrize("kind", MODELS)
def test_generate_batch(kind):
    (fast, plain), inputs = twins(MODELS[kind]()), prompts(5, 21, 3, 17)
    with lora_fused.capture() as report:
        got = fast.generate_batch(inputs, adapter_names=NAMES, **settings())
    assert not report.graphs, "the trial for the cache's shapes is not worth a compile"
    want = [continuation(plain, *pair) for pair in zip(NAMES, inputs, strict=True)]
    assert [each.generated_tokens for each in got.values()] == want


def test_forks_and_preempted_requests_keep_their_adapter(monkeypatch):
    state = transformers.generation.continuous_batching.RequestState
    restarts, restart = [], state.create_equivalent_initial_request
    monkeypatch.setattr(
        state, "create_equivalent_initial_request", lambda own: restarts.append(0) or restart(own)
    )
    (fast, plain), inputs = twins(lively()), prompts(7, 7, 7, 7)
    got = fast.generate_batch(inputs, adapter_names=NAMES, **settings(2, num_blocks=8, safety_margin=0.0))
    want = [continuation(plain, *pair) for pair in zip(NAMES, inputs, strict=True) for _ in range(2)]
    assert [each.generated_tokens for each in got.values()] == want
    assert restarts


def test_padded_steps_that_may_not_compile():
    (fast, plain), inputs = twins(lively()), prompts(5, 9, 2)
    config = transformers.CompileConfig(backend=lambda *_: 1 / 0, mode=None)
    padded = settings(varlen_compile_config=config, decode_compile_config=config, q_padding_interval_size=8)
    got = fast.generate_batch(inputs, adapter_names=NAMES[:3], **padded)
    want = [continuation(plain, *pair) for pair in zip(NAMES, inputs, strict=False)]
    assert [each.generated_tokens for each in got.values()] == want


@pytest.mark.parametrize("names", [None, ["a2", "a1"]], ids=str)
def test_generate_with_a_paged_cache(names):
    (fast, plain), inputs = twins(lively()), prompts(6, 6)
    got = fast.generate(
        input_ids=torch.tensor(inputs, device=DEVICE), cache_implementation="paged", max_new_tokens=STEPS,
        continuous_batching_config=settings()["continuous_batching_config"], adapter_names=names,
        disable_compile=True,
    )  # fmt: skip
    want = [continuation(plain, *pair) for pair in zip(names or [None] * 2, inputs, strict=True)]
    assert got[0, :, 6:].tolist() == want


def test_prefixes_are_shared_only_for_the_same_mix_of_the_same_weights(monkeypatch):
    cache, shared = transformers.generation.continuous_batching.PagedAttentionCache, []
    search = cache.search_prefix_match
    monkeypatch.setattr(
        cache, "search_prefix_match", lambda *args: shared.append(search(*args)) or shared[-1]
    )
    models, (prompt,) = twins(lively()), prompts(18)

    def layers(model):
        return [each for each in model.modules() if hasattr(each, "lora_B")]

    changes = [
        lambda model: [each.lora_B["a1"].weight.data.neg_() for each in layers(model)],
        lambda model: [each.set_scale("a1", 3) for each in layers(model)],
        lambda model: [setattr(b := each.lora_B["a1"].weight, "data", -b.data) for each in layers(model)],
    ]
    with serving(models[0], allow_block_sharing=True) as manager:

        def is_shared(name):
            shared.clear()
            manager.add_request(prompt, adapter_name=name)
            assert [*results(manager, 1).values()] == [continuation(models[1], name, prompt)]
            return shared[0] > 0

        assert [is_shared(name) for name in (*NAMES, None, *NAMES, None)] == [False] * 5 + [True] * 5
        for change in changes:
            for model in models:
                change(model)
            assert [is_shared("a1"), is_shared("a1"), is_shared("a2")] == [False, True, True]
        for model in models:
            model.set_adapter("a2")
        assert not is_shared(None)


def test_bad_names_and_changes_leave_the_others_running(tmp_path):
    (fast, plain), inputs = twins(lively()), prompts(9, 5, 4)
    lively((5,)).save_pretrained(tmp_path)
    with serving(fast) as manager:
        with manager.pause():
            ids = manager.add_requests(inputs[:2], adapter_names=["a1", {"a2": 1.0}])
            with pytest.raises(ValueError, match="no adapter is named 'typo'"):
                manager.add_request(inputs[2], adapter_name="typo")
            with pytest.raises(ValueError, match=r"batch size \(3\), got 1"):
                manager.add_requests(inputs, adapter_names=["a0"])
            with pytest.raises(TypeError, match="takes adapter_name"):
                manager.add_request(inputs[2], adapter_names=["a0"])
            for change in (
                lambda: fast.delete_adapter("a1"),
                fast.merge_adapter,
                fast.unload,
                lambda: lora_fused.unprepare(fast),
            ):
                with pytest.raises(RuntimeError, match=r"still use \['a1', 'a2'\]"):
                    change()
        for model in (fast, plain):
            model.load_adapter(tmp_path / "a0", "new")
        ids.append(manager.add_request(inputs[2], adapter_name="new"))
        want = [continuation(plain, *pair) for pair in zip(["a1", "a2", "new"], inputs, strict=True)]
        assert results(manager, 3) == dict(zip(ids, want, strict=True))
        fast.delete_adapter("a1")


@pytest.mark.parametrize(("count", "graphs"), [(40, False), pytest.param(500, True, marks=pytest.mark.slow)])
def test_random_arrivals_cancellations_and_swaps(count, graphs):
    draw = random.Random(int(os.environ.get("SEED", 0)))
    models = fast, plain = twins(lively())
    stems, wanted, got = prompts(3, 9, 14), {}, {}

    def wait_for(ids):
        while not got.keys() >= ids:
            got.update(results(manager, 1))

    paging = {"use_cuda_graph": graphs, "use_async_batching": graphs}
    with recorded_batches(), serving(fast, num_blocks=24, allow_block_sharing=True, **paging) as manager:
        for _ in range(count):
            name, prompt = draw.choice([*NAMES, None]), draw.choice(stems) + prompts(draw.randint(1, 6))[0]
            if draw.random() < 0.1:
                wait_for({own for own, (its_name, _) in wanted.items() if its_name == "a1"})
                with manager.pause():
                    for key, weight in plain.named_parameters():
                        if "lora_B.a1" in key:
                            new = torch.randn_like(weight) / 4
                            for model in models:
                                model.get_parameter(key).data.copy_(new)
            want = continuation(plain, name, prompt)
            for _ in range(draw.randint(1, 3)):
                own = manager.add_request(prompt, adapter_name=name)
                if draw.random() < 0.15:
                    time.sleep(draw.random() / 50)
                    manager.cancel_request(own)
                else:
                    wanted[own] = name, want
        wait_for(wanted.keys())
    assert {own: got[own] for own in wanted} == {own: want for own, (_, want) in wanted.items()}
