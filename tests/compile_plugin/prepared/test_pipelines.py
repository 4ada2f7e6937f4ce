"""diffusers pipelines, beside their stock twins."""

import contextlib
import copy
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
from peft import LoraConfig

import lora_fused
from graph_runs import no_compile
from lora_fused._prepared.call.dispatcher import Dispatcher
from lora_fused._prepared.call.inventory import Inventory
from lora_fused._prepared.call.switching import Walked
from lora_fused._prepared.kinds.linear import ByAddress
from lora_fused._prepared.store import slots
from support import DEVICE, LENIENT, QUICK, assert_close

tiny_pipelines = pytest.importorskip("tiny_pipelines")  # it imports diffusers
Tiny, flux, sdxl, wan = (getattr(tiny_pipelines, name) for name in ("Tiny", "flux", "sdxl", "wan"))
every_pipeline = pytest.mark.parametrize("build", [flux, pytest.param(sdxl, marks=pytest.mark.slow), wan])


def compiled(tiny, options=QUICK):
    return lora_fused.compile(copy.deepcopy(tiny.stock), max_adapters=4, max_rank=8, options=options)


def loading(file, name, **settings):
    return lambda pipe: pipe.load_lora_weights(dict(file), adapter_name=name, **settings)


def alone(tiny, item):
    weights = {item: 1.0} if isinstance(item, str) else item
    pipe = copy.deepcopy(tiny.stock)
    pipe.disable_lora() if item == "__base__" else pipe.set_adapters(list(weights), list(weights.values()))
    return tiny.run(pipe)


@every_pipeline
@pytest.mark.filterwarnings("error:lora_fused")
def test_loras_come_and_go(build):
    tiny = Tiny(build)
    pipe, ink, oil = compiled(tiny), tiny.lora(4, with_text=True), tiny.lora(8)

    def rewrites_after(step):
        step(tiny.stock), step(pipe)
        with lora_fused.capture() as report:
            assert_close(tiny.run(pipe), tiny.run(tiny.stock), 1e-3)
        return report.counts["lora"] if report.graphs else None

    assert rewrites_after(lambda _: None) == 0
    assert rewrites_after(loading(ink, "ink")) >= 7
    assert rewrites_after(loading(oil, "oil")) is None
    for step in (
        lambda p: p.set_adapters(["ink", "oil"], [0.5, 0.7]),
        lambda p: p.set_adapters(["oil", "ink"], [0.1, -0.9]),
        lambda p: p.disable_lora(),
        lambda p: p.enable_lora(),
        lambda p: (p.set_adapters("oil"), p.delete_adapters("ink")),
        loading(tiny.lora(8), "oil", hotswap=True),
        lambda p: p.fuse_lora(lora_scale=0.5, adapter_names=["oil"]),
        lambda p: p.unfuse_lora(),
        lambda p: p.unload_lora_weights(),
        loading(oil, "again"),
        lambda p: p.delete_adapters("again"),
        loading(ink, "last"),
    ):
        assert rewrites_after(step) is None
    with no_compile():
        tiny.run(pipe)


@every_pipeline
def test_each_prompt_has_its_own_mix(build):
    tiny = Tiny(build)
    pipe = compiled(tiny)
    for step in (loading(tiny.lora(4, with_text=True), "ink"), loading(tiny.lora(8), "oil")):
        step(tiny.stock), step(pipe)
    for names in (["ink", "oil"], ["__base__", "ink"], ["oil", {"ink": 0.5, "oil": -0.8}]):
        want = [alone(tiny, item).chunk(2)[prompt] for prompt, item in enumerate(names)]
        assert_close(tiny.run(pipe, adapter_names=names), torch.cat(want), 1e-3)
    with no_compile():
        tiny.run(pipe, adapter_names=["oil", "ink"])


def test_siblings_share_a_call_under_any_strengths():
    tiny = Tiny(flux)
    pipe, load = compiled(tiny), loading(tiny.lora(4, ["to_q", "to_k", "to_v"]), "ink")
    for each in (pipe, tiny.stock):
        load(each), each.set_adapters("ink", 0.6)
    with lora_fused.capture() as report:
        assert_close(tiny.run(pipe), tiny.run(tiny.stock), 1e-3)
    assert report.rewrites and all("one of 3 siblings" in each.detail for each in report.rewrites)


@pytest.mark.filterwarnings("error:lora_fused")
def test_a_scale_and_convolutions_in_a_mix():
    tiny = Tiny(sdxl)
    pipe = compiled(tiny)
    for step in (loading(tiny.lora(4, ["to_q", "conv1"], True), "ink"), loading(tiny.lora(2), "oil")):
        step(tiny.stock), step(pipe)
    with lora_fused.capture() as report:
        tiny.run(pipe, adapter_names=["oil", "ink"])
    assert len(report.graphs) == 1
    with no_compile():
        got = tiny.run(pipe, adapter_names=["ink", "oil"], cross_attention_kwargs={"scale": 0.5})
    want = [alone(tiny, {name: 0.5}).chunk(2)[prompt] for prompt, name in enumerate(["ink", "oil"])]
    assert_close(got, torch.cat(want), 1e-3)


@pytest.mark.filterwarnings("error:lora_fused")
def test_new_strengths_read_no_layer_again_and_a_scale_writes_none(monkeypatch):
    tiny = Tiny(flux)
    pipe, names = lora_fused.prepare(copy.deepcopy(tiny.stock)), ["ink", "oil"]
    for step in (*map(loading, (tiny.lora(4), tiny.lora(8)), names), lambda p: p.set_adapters(names)):
        step(tiny.stock), step(pipe)
    tiny.run(pipe)
    uploads = mock.Mock(wraps=slots.make_writes)
    monkeypatch.setattr(slots, "make_writes", uploads)
    monkeypatch.setattr(Inventory, "_read_layer", None)
    monkeypatch.setattr(Inventory, "_read_adapter", None)
    for weights in ([0.5, -0.7], [1, 1]):
        tiny.stock.set_adapters([*names], weights), pipe.set_adapters([*names], weights)
        for more in ({}, {"joint_attention_kwargs": {"scale": 0.3}}):
            assert_close(tiny.run(pipe, **more), tiny.run(tiny.stock, **more), 1e-3)
    assert uploads.call_count == 2

    monkeypatch.undo()
    monkeypatch.setattr(ByAddress, "takes", lambda *_: False)  # as when a hook has moved the layer
    assert_close(tiny.run(pipe, **more), tiny.run(tiny.stock, **more), 1e-3)


def test_new_strengths_walk_no_model_again_and_reach_a_block_that_was_replaced(monkeypatch):
    tiny = Tiny(flux)
    pipe, load = lora_fused.prepare(copy.deepcopy(tiny.stock)), loading(tiny.lora(4), "ink")
    monkeypatch.setattr(Walked, "of", walks := mock.Mock(wraps=Walked.of))
    for each in (pipe, tiny.stock):
        load(each), each.set_adapters("ink", 0.6), each.set_adapters("ink", 0.3)
    assert walks.call_count == 1 and "named_modules" not in vars(pipe.transformer)
    for each in (pipe, tiny.stock):
        each.transformer.transformer_blocks[0] = copy.deepcopy(tiny.stock.transformer.transformer_blocks[0])
        each.set_adapters("ink", -2.0)
    assert_close(tiny.run(pipe), tiny.run(tiny.stock), 1e-3)


def test_set_adapters_keeps_no_deleted_lora_alive():
    tiny = Tiny(flux)
    pipe = lora_fused.prepare(tiny.stock)
    loading(tiny.lora(4), "ink")(pipe), tiny.run(pipe), pipe.set_adapters("ink", 0.5)
    held = [weakref.ref(each) for name, each in pipe.transformer.named_parameters() if "lora_" in name]
    pipe.delete_adapters("ink")
    gc.collect()
    assert held and all(each() is None for each in held)


def test_adapters_that_wait_on_the_host_are_told_of_once(monkeypatch):
    tiny = Tiny(flux)
    loading(tiny.lora(4), "ink")(tiny.stock)
    model = lora_fused.prepare(tiny.stock.transformer.cpu())
    monkeypatch.setattr(Dispatcher, "run", lambda *_: None)
    with pytest.warns(UserWarning, match="keeps PEFT's own code, since its adapters are offloaded") as told:
        for _ in range(2):
            model(torch.empty(1, 4, 4, device="meta"))
    assert len(told) == 1


def in_kohyas_format(file, alpha):
    """For a UNet. Each layer's alpha differs, and every other layer loses half of its rank."""
    converted = {}
    for i, layer in enumerate(key.removesuffix(".lora_A.weight") for key in file if "lora_A" in key):
        a, b, name = file[f"{layer}.lora_A.weight"], file[f"{layer}.lora_B.weight"], layer.replace(".", "_")
        rank = len(a) // (1 + i % 2)
        parts = {
            "lora_down.weight": a[:rank],
            "lora_up.weight": b[:, :rank],
            "alpha": torch.tensor(alpha + i),
        }
        converted |= {f"lora_{name}.{key}": value.clone() for key, value in parts.items()}
    return converted


@pytest.mark.filterwarnings("error:lora_fused")
def test_kohyas_files_and_weights_by_block():
    tiny = Tiny(sdxl)
    pipe, targets = compiled(tiny), ["to_q", "to_v", "conv2"]
    ink, oil = (in_kohyas_format(tiny.lora(rank, targets), alpha) for rank, alpha in ((4, 1.0), (8, 3.0)))
    bare = tiny.run(tiny.stock)

    def assert_same_after(step):
        step(tiny.stock), step(pipe)
        assert_close(got := tiny.run(pipe), tiny.run(tiny.stock), 1e-3)
        assert not torch.allclose(got, bare, atol=1e-2)

    assert_same_after(loading(ink, "ink"))
    with no_compile():
        assert_same_after(loading(oil, "oil"))
        assert_same_after(lambda p: p.set_adapters("ink", {"unet": {"mid": 0.3}}))


def by_groups(pipe):
    pipe.enable_group_offload(torch.device(DEVICE), offload_type="block_level", num_blocks_per_group=1)


def layer_by_layer(pipe):
    """diffusers' own method asks for an accelerator."""
    for part in (pipe.vae, pipe.unet, pipe.text_encoder, pipe.text_encoder_2):
        pytest.importorskip("accelerate").cpu_offload(part, torch.device(DEVICE))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("offload", "warning"),
    [
        (lambda pipe: pipe.enable_model_cpu_offload(device=DEVICE), None),
        (by_groups, None),
        (layer_by_layer, "sharded, offloaded"),
    ],
    ids=["whole models", "groups", "layers"],
)
def test_offloading(offload, warning):
    tiny = Tiny(sdxl)
    pipe = compiled(tiny, LENIENT)
    for step in (
        loading(tiny.lora(4, ["to_q"], with_text=True), "ink"),
        loading(tiny.lora(8, ["to_q"]), "oil"),
    ):
        step(tiny.stock), step(pipe)
    lora_fused.prepare(pipe.text_encoder)
    offload(pipe)
    assert_close(tiny.run(pipe), tiny.run(tiny.stock), 1e-3)
    with pytest.warns(UserWarning, match=warning) if warning else contextlib.nullcontext():
        got = tiny.run(pipe, adapter_names=["ink", "oil"])
    assert_close(got, torch.cat([alone(tiny, "ink")[:2], alone(tiny, "oil")[2:]]), 1e-3)


def test_an_offloaded_text_encoder_asks_to_be_prepared():
    tiny = Tiny(sdxl)
    pipe = lora_fused.prepare(tiny.stock)
    loading(tiny.lora(4, with_text=True), "ink")(pipe), by_groups(pipe)
    with pytest.raises(ValueError, match=r"CLIPTextModel has LoRAs .* call lora_fused.prepare on it first"):
        tiny.run(pipe, adapter_names=["ink", "__base__"])


def test_a_mix_is_applied_or_refused():
    tiny = Tiny(flux)
    pipe = lora_fused.prepare(tiny.stock)
    loading(tiny.lora(4), "ink")(pipe)
    for inputs, message in (
        ({"adapter_names": ["ink"]}, r"batch size \(2\), got 1"),
        ({"adapter_names": ["ink", "typo"]}, "no adapter is named 'typo'"),
        ({"joint_attention_kwargs": {"adapter_names": ["ink", "ink"]}}, "pass them to the pipeline"),
    ):
        with pytest.raises(ValueError, match=message):
            tiny.run(pipe, **inputs)
    plain = pickle.loads(pickle.dumps(pipe.transformer))
    pipe.transformer.forward = plain.forward
    with pytest.raises(RuntimeError, match="in a way that drops them"):
        tiny.run(pipe, adapter_names=["ink", "__base__"])


def test_a_pipeline_that_shares_the_denoiser():
    tiny = Tiny(sdxl)
    loading(tiny.lora(4), "ink")(tiny.stock)
    want = torch.cat([alone(tiny, "ink")[:2], alone(tiny, "__base__")[2:]])
    other = type(tiny.stock).from_pipe(lora_fused.prepare(copy.deepcopy(tiny.stock)))
    with pytest.raises(ValueError, match="drops them, since only its UNet2DConditionModel is prepared"):
        tiny.run(other, adapter_names=["ink", "__base__"])
    assert_close(tiny.run(lora_fused.prepare(other), adapter_names=["ink", "__base__"]), want, 1e-3)


def test_loras_in_a_vae_refuse_a_mix():
    tiny = Tiny(sdxl)
    pipe = lora_fused.prepare(tiny.stock)
    pipe.vae.add_adapter(LoraConfig(target_modules=["conv_out"]), "ink")
    with pytest.raises(ValueError, match="runs the LoRAs of its AutoencoderKL in a way that drops them"):
        tiny.run(pipe, adapter_names=["ink", "__base__"], output_type="pt")


class EndToEnd(tiny_pipelines.diffusers.FluxPipeline):
    """It runs its whole batch twice over: for copies, or, as CogVideoX's does, overruling their number."""

    def __call__(self, prompt_embeds, pooled_prompt_embeds, num_images_per_prompt, overrules, **_):
        if overrules:
            num_images_per_prompt = 1  # noqa: F841
        texts, pooled = (torch.cat([each] * 2) for each in (prompt_embeds, pooled_prompt_embeds))
        images, ids = texts[..., :4], texts.new_zeros(6, 3)
        return self.transformer(
            images, encoder_hidden_states=texts, pooled_projections=pooled, timestep=pooled[:, 0],
            img_ids=ids, txt_ids=ids,
        )  # fmt: skip


def test_a_batch_that_is_laid_out_in_another_way():
    tiny = Tiny(flux)
    loading(tiny.lora(4), "ink")(tiny.stock)
    pipe, copies = EndToEnd(**tiny.stock.components), {"num_images_per_prompt": 2}
    want = tiny.run(pipe, **copies, overrules=True)
    got = tiny.run(lora_fused.prepare(pipe), **copies, overrules=True, adapter_names=["ink", "__base__"])
    assert torch.isclose(got, want, atol=1e-4).flatten(1).all(1).tolist() == [True, False] * 2
    with pytest.raises(ValueError, match="cannot tell which of the 2 prompts"):
        tiny.run(pipe, **copies, overrules=False, adapter_names=["ink", "__base__"])


def test_a_bad_file_leaves_the_pipeline_as_it_was():
    tiny = Tiny(sdxl)
    pipe, file = lora_fused.prepare(copy.deepcopy(tiny.stock)), tiny.lora(4, with_text=True)
    key = next(key for key in file if key.startswith("text_encoder") and "lora_A" in key)
    with pytest.raises(RuntimeError, match="mismatch"):
        loading({**file, key: file[key][:, :3]}, "ink")(pipe)
    assert not any(pipe.get_list_adapters().values())
    assert_close(tiny.run(pipe), tiny.run(tiny.stock))
    loading(file, "ink")(pipe), loading(file, "ink")(tiny.stock)
    assert_close(tiny.run(pipe), tiny.run(tiny.stock), 1e-3)


def test_repeated_blocks():
    tiny = Tiny(flux)
    pipe = lora_fused.prepare(copy.deepcopy(tiny.stock), max_adapters=2, max_rank=8)
    pipe.transformer.compile_repeated_blocks(backend="lora_fused", options=LENIENT)
    for step in (loading(tiny.lora(4), "ink"), loading(tiny.lora(8), "oil")):
        step(tiny.stock), step(pipe)
    with lora_fused.capture() as report:
        tiny.run(pipe, adapter_names=["ink", "oil"])
    assert report.counts["lora"] == 7
    with no_compile():
        got = tiny.run(pipe, adapter_names=["oil", "ink"])
    assert_close(got, torch.stack([alone(tiny, "oil")[0], alone(tiny, "ink")[1]]), 1e-3)


def test_it_is_still_a_plain_pipeline(tmp_path):
    tiny = Tiny(sdxl)
    kind, pipe = type(tiny.stock), lora_fused.prepare(copy.deepcopy(tiny.stock))
    pipe.save_pretrained(tmp_path)
    assert_close(tiny.run(kind.from_pretrained(tmp_path).to(pipe.device)), tiny.run(tiny.stock))
    load = loading(tiny.lora(4), "ink")
    load(pipe), load(tiny.stock)
    twin, pickled = copy.deepcopy(pipe), pickle.loads(pickle.dumps(pipe))
    assert_close(tiny.run(twin, adapter_names=["ink"] * 2), tiny.run(tiny.stock), 1e-3)
    for plain in (pickled, lora_fused.unprepare(pipe)):
        assert (type(plain), type(plain.unet)) == (kind, type(tiny.stock.unet))
        assert_close(tiny.run(plain), tiny.run(tiny.stock))
