"""Mixes, switches and loads: plain PEFT's logits, with no new graph."""

import copy
import itertools
import random
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import LoraConfig
from peft.tuners.lora import LoraLayer
from peft.utils.hotswap import hotswap_adapter, prepare_model_for_compiled_hotswap

import lora_fused
from graph_runs import no_compile
from lora_fused_kernels.lora.problem import Projection
from lora_fused_kernels.lora.projection import project
from lora_fused_patterns.torch_internals import example
from peft_models import MIX, assert_same_logits, llama, prompt, saved_adapter, twins
from support import DEVICE, QUICK, assert_close, fused_calls, needs_gpu

pytestmark = pytest.mark.usefixtures("no_grad")


def warmed(model, **settings):
    fast, plain = twins(model, fullgraph=True, **settings)
    with lora_fused.capture() as report:
        assert_same_logits(fast, plain)
        assert_same_logits(fast, plain, adapter_names=["a0"] * 5)
    assert (report.counts["lora"], len(report.graphs), report.declined) == (14, 2, [])
    return fast, plain


def lora_layers(model):
    return [module for module in model.modules() if isinstance(module, LoraLayer)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_tables_go_straight_into_four_fused_ops(dtype):
    fast, plain = twins(llama((4, 8, 3), dtype), options={"strict": True})
    batch = prompt()
    for routing in ({}, {"adapter_names": MIX}):
        with lora_fused.capture() as report:
            got, want = fast(**batch, **routing).logits, plain(**batch, **routing).logits
        assert_close(got, want, 1e-4 if dtype == torch.float32 else 4e-2)
        assert (fused_calls(report), fused_calls(report, "route")) == (4, 1)
        nodes = report.graphs[0].after.graph.find_nodes(op="placeholder")
        tables = [node for node in nodes if node.name.endswith("adapters_table")]
        assert len(tables) == 7
        assert {str(user.target) for each in tables for user in each.users} == {"lora_fused.project.default"}


def test_a_new_reservation_compiles_once():
    fast, plain = twins(llama((4, 8, 3), target_modules=["v_proj"]))
    assert_same_logits(fast, plain, adapter_names=MIX)
    for change in (
        lambda: lora_fused.prepare(fast, max_rank=9),
        lambda: lora_fused.prepare(fast, max_adapters=7),
    ):
        change()
        with lora_fused.capture() as report:
            assert_same_logits(fast, plain, adapter_names=MIX)
        assert len(report.graphs) == 1


def test_mixes_switches_and_scales():
    fast, plain = warmed(llama((4, 8, 3), alpha_pattern={"q_proj": 3}, lora_dropout=0.1))
    with no_compile():
        for seed in range(12):
            assert_same_logits(fast, plain, adapter_names=random.Random(seed).choices(MIX, k=5))
        for change in (
            lambda model: model.set_adapter("a1"),
            lambda model: lora_layers(model)[2].set_scale("a1", 7.0),
            lambda model: [layer.scale_layer(0.5) for layer in lora_layers(model)],
            lambda model: lora_layers(model)[0].scaling.update(a0=0.0),
            lambda model: model.base_model.disable_adapter_layers(),
            lambda model: model.base_model.enable_adapter_layers(),
        ):
            change(fast), change(plain)
            assert_same_logits(fast, plain)
            assert_same_logits(fast, plain, adapter_names=MIX)
        with fast.disable_adapter(), plain.disable_adapter():
            assert_same_logits(fast, plain)
            assert_same_logits(fast, plain, adapter_names=MIX)
        assert_same_logits(fast, plain)


def test_loading_deleting_and_hot_swapping(tmp_path):
    fast, plain = warmed(llama((4, 8)), max_adapters=3, max_rank=12)
    narrow = saved_adapter(tmp_path / "narrow", 5, lora_alpha=20, target_modules=["q_proj", "up_proj"])
    names = ["new", "a0", "new", "__base__", "a1"]
    with no_compile(), warnings.catch_warnings():
        warnings.filterwarnings("error", "lora_fused")
        for folder in (saved_adapter(tmp_path / "wide", 12), narrow):
            with torch.inference_mode():
                fast.load_adapter(folder, adapter_name="new")
            plain.load_adapter(folder, adapter_name="new")
            assert_same_logits(fast, plain, adapter_names=names)
            fast.delete_adapter("new"), plain.delete_adapter("new")
            with pytest.raises(ValueError, match="no adapter is named 'new'"):
                fast(**prompt(), adapter_names=names)
        for rank in (4, 2, 11):
            folder = saved_adapter(tmp_path / str(rank), rank, lora_alpha=rank * rank)
            for model in (fast, plain):
                hotswap_adapter(model, folder, "a0")
            assert_same_logits(fast, plain)
        for model in (fast, plain):
            prepare_model_for_compiled_hotswap(model, target_rank=12, check_compiled="ignore")
        assert_same_logits(fast, plain)
        for model in (fast, plain):
            hotswap_adapter(model, narrow, "a0")
        assert_same_logits(fast, plain)


@pytest.mark.parametrize(
    ("room", "settings", "says"),
    [
        ({}, {"rank": 4}, "2 adapters"),
        ({"max_adapters": 2}, {"rank": 9}, "rank 9"),
        ({"max_adapters": 2}, {"rank": 4, "target_modules": ["v_proj"]}, "1 more layers"),
    ],
)
def test_growth_compiles_once_more_and_says_so(tmp_path, room, settings, says):
    fast, plain = twins(llama(target_modules=["q_proj"]), **room)
    assert_same_logits(fast, plain, adapter_names=["a0"] * 5)
    folder = saved_adapter(tmp_path, **{"target_modules": ["q_proj"], **settings})
    with pytest.warns(UserWarning, match=f"grew to {says}"):
        fast.load_adapter(folder, adapter_name="new")
    plain.load_adapter(folder, adapter_name="new")
    with lora_fused.capture() as report:
        for names in (["new", "a0"] * 2, ["a0", "new"] * 2):
            assert_same_logits(fast, plain, adapter_names=[*names, "new"])
    assert len(report.graphs) == 1
    assert report.counts["lora"] == 1 + ("target_modules" in settings)


def test_weighted_rows_and_several_active_adapters():
    fast, plain = twins(
        llama((4, 8, 3), attention_bias=True, lora_bias=True, target_modules=["q_proj", "v_proj"])
    )
    batch = prompt(4)
    rows = [{"a0": 0.7, "a1": -0.3}, "a2", {}, {"a1": 2}]
    with lora_fused.capture() as report:
        got = fast(**batch, adapter_names=rows).logits
    assert (report.counts["lora"], fused_calls(report), report.declined) == (2, 1, [])
    (call,) = report.graphs[0].after.graph.find_nodes(op="call_function", target=project)
    p = Projection(*torch.fx.node.map_arg(call.args, example))
    assert (p.slots.shape, p.strengths.shape, p.order, [*p.gates]) == ((4, 2), (4, 2), None, [None] * 2)
    assert p.weights
    for i, row in enumerate([rows[0], {"a2": 1}, {"a0": 0}, rows[3]]):
        twin = copy.deepcopy(plain)
        twin.base_model.set_adapter(list(row))
        for layer in lora_layers(twin):
            for name, weight in row.items():
                layer.set_scale(name, weight)
        assert_close(got[i], twin(**batch).logits[i])
    for model in (fast, plain):
        model.base_model.set_adapter(["a2", "a0"])
    assert_same_logits(fast, plain)


def test_a_weight_of_zero_shuts_out_a_nan():
    fast = lora_fused.prepare(llama((4, 8)))
    lora_layers(fast)[0].lora_A["a1"].weight.fill_(torch.nan)
    batch = prompt(2)
    got = fast(**batch, adapter_names=[{"a0": 1, "a1": 0}, {"a1": 0}]).logits
    assert_close(got, fast(**batch, adapter_names=["a0", "__base__"]).logits)


def test_varying_shapes_take_a_few_graphs():
    fast, plain = twins(llama((4, 8, 3)))
    with lora_fused.capture() as report:
        for rows, length in [(2, 5), (3, 7), (5, 4), (4, 4), (2, 9), (5, 11)]:
            assert_same_logits(fast, plain, prompt(rows, length), adapter_names=MIX[:rows])
    assert (len(report.graphs), fused_calls(report)) == (2, 8)


@pytest.mark.parametrize("backend", [None, "eager", "inductor", "lora_fused"])
def test_a_prepared_model_under_the_users_own_compile(backend):
    plain = llama((4, 8, 3))
    prepared = lora_fused.prepare(copy.deepcopy(plain))
    fast = torch.compile(prepared, backend=backend, fullgraph=True) if backend else prepared
    with lora_fused.capture() as report:
        assert_same_logits(fast, plain)
        assert_same_logits(fast, plain, adapter_names=MIX)
    assert report.counts["lora"] == (14 if backend == "lora_fused" else 0)
    with torch.compiler.set_stance("fail_on_recompile"):
        fast.set_adapter("a2"), plain.set_adapter("a2")
        assert_same_logits(fast, plain)
        assert_same_logits(fast, plain, adapter_names=MIX[::-1])


def test_inside_a_compiled_function_and_under_explain():
    fast, plain = twins(llama((4, 8, 3)))
    batch = prompt()
    whole = torch.compile(lambda: fast(**batch).logits, backend="eager", fullgraph=True)
    assert_close(whole(), plain(**batch).logits)
    mixed = torch.compile(lambda names: fast(**batch, adapter_names=names).logits, backend="eager")
    for names in (MIX, MIX[::-1]):
        assert_close(mixed(names), plain(**batch, adapter_names=names).logits)
    for _ in range(2):
        report = lora_fused.explain(fast, **batch, adapter_names=MIX)
        assert [r.detail.startswith("a bank") for r in report.rewrites] == [True] * 7


def test_a_nan_stays_with_its_adapter():
    fast, plain = twins(llama((4, 8, 3)))
    for name, parameter in fast.named_parameters():
        if ".a2." in name:
            parameter.fill_(torch.nan)
    names = ["a0", "__base__", "a1", "a0", "a1"]
    assert_same_logits(fast, plain, adapter_names=names)
    assert_same_logits(lora_fused.prepare(lora_fused.unprepare(fast)), plain, adapter_names=names)


def test_an_exception_leaves_no_mix_behind():
    fast, plain = warmed(llama((4, 8, 3)))
    with pytest.raises(Exception, match=r"input_ids|inputs_embeds"):
        fast(**prompt(), inputs_embeds=torch.zeros(5, 6, 48, device=DEVICE), adapter_names=MIX)
    assert_same_logits(fast, plain)
    assert_same_logits(fast.get_base_model(), plain)
    batch = prompt()
    assert_close(fast.get_base_model().model(**batch)[0], plain.get_base_model().model(**batch)[0])


@pytest.mark.parametrize(
    "settings", [{}, pytest.param({"mode": "reduce-overhead", "options": None}, marks=needs_gpu)]
)
def test_threads_keep_their_own_mixes_and_outputs(settings):
    fast, plain = twins(llama((4, 8, 3)), **settings)
    batch, mixes = prompt(), [random.Random(seed).choices(MIX, k=5) for seed in range(40)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(torch.no_grad()(lambda names: fast(**batch, adapter_names=names)), mixes))
    for names, output in zip(mixes, outputs, strict=True):
        assert_close(output.logits, plain(**batch, adapter_names=names).logits)


def test_what_cuda_graphs_would_read_in_place_never_moves(tmp_path):
    places = []

    def backend(graph, inputs):
        static = [hasattr(tensor, "_dynamo_static_input_type") for tensor in inputs]

        def run(*tensors):
            places.append(list(itertools.compress(tensors, static)))  # kept, so that no address is reused
            return graph(*tensors)

        return run

    fast, plain = twins(llama((4, 8, 3)), backend=backend, options=None)
    for scale, names in enumerate((MIX, MIX[::-1])):
        folder = saved_adapter(tmp_path / str(scale), 5 + scale)
        for model in (fast, plain):
            model.delete_adapter("a2")
            model.load_adapter(folder, adapter_name="a2")
            hotswap_adapter(model, folder, "a1")
            lora_layers(model)[0].set_scale("a0", scale)
        assert_same_logits(fast, plain, adapter_names=names)
    first, second = ([tensor.data_ptr() for tensor in each] for each in places)
    assert first == second and len(first) > 7 * 2


@needs_gpu
def test_cuda_graphs_follow_loads_and_scales(tmp_path):
    fast, plain = warmed(llama((4, 8, 3)), max_adapters=4, mode="reduce-overhead", options=None)
    with no_compile():
        for turn in range(4):
            folder = saved_adapter(tmp_path / str(turn), 2 + turn, lora_alpha=9)
            for model in (fast, plain):
                model.load_adapter(folder, adapter_name="new")
                lora_layers(model)[0].set_scale("a0", turn)
            assert_same_logits(fast, plain, adapter_names=["new", *MIX[turn:], *MIX[:turn]][:5])
            fast.delete_adapter("new"), plain.delete_adapter("new")
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize(
    ("names", "error", "says"),
    [
        (["a0", "a9", "a1", "a1", "a1"], ValueError, "no adapter is named 'a9'"),
        (["a0"], ValueError, r"batch size \(5\), got 1"),
        ([], ValueError, "got 0"),
        ("a0a0a", TypeError, "expected a list"),
        ([None] * 5, TypeError, "got None"),
        ([{"a0": float("nan")}] * 5, ValueError, "finite number"),
        ([{"a7": 1}] * 5, ValueError, "'a7'"),
    ],
)
def test_bad_names(names, error, says):
    plain = llama((4, 8, 3))
    fast = lora_fused.prepare(copy.deepcopy(plain))
    for call in (fast, fast.generate):
        with pytest.raises(error, match=says):
            call(**prompt(), adapter_names=names)
    assert_same_logits(fast, plain, adapter_names=MIX)


@pytest.mark.parametrize(
    ("arguments", "error", "says"),
    [
        ({"max_adapters": 1}, ValueError, "at least the 2 loaded"),
        ({"max_adapters": 2.5}, ValueError, "max_adapters: expected a positive integer"),
        ({"max_rank": 7}, ValueError, "largest loaded rank, 8"),
        ({"mode": "fast"}, ValueError, "mode"),
        ({"fulgraph": True}, TypeError, "fulgraph"),
    ],
)
def test_bad_arguments_leave_the_model_plain(arguments, error, says):
    model = llama((4, 8))
    classes = [type(module) for module in model.modules()]
    with pytest.raises(error, match=says):
        lora_fused.compile(model, **arguments)
    assert [type(module) for module in model.modules()] == classes


def test_a_model_without_lora():
    with pytest.raises(ValueError, match="Linear has none"):
        lora_fused.prepare(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match=r"expected a torch\.nn\.Module"):
        lora_fused.compile(lambda x: x)


def test_a_failed_load_changes_nothing(tmp_path):
    fast, plain = twins(llama((4, 8), target_modules=["q_proj"]), max_adapters=3)
    assert_same_logits(fast, plain, adapter_names=["a1"] * 5)
    folder = saved_adapter(tmp_path, 4, target_modules=["q_proj", "v_proj"])
    LoraConfig(r=6, target_modules=["q_proj", "v_proj"]).save_pretrained(folder)  # not the weights' rank
    for path, name in ((folder, "new"), (folder, "a1"), (tmp_path, "new")):
        with pytest.raises((RuntimeError, ValueError, OSError)):
            fast.load_adapter(path, adapter_name=name)
    assert list(fast.peft_config) == ["a0", "a1"]
    assert_close(fast.state_dict(), plain.state_dict(), 0)
    with no_compile():
        assert_same_logits(fast, plain, adapter_names=["a1", "a0", "a1", "a0", "a0"])


@pytest.mark.slow
def test_the_plain_backend_names_the_cure_once():
    fast = torch.compile(llama((4, 8, 3), target_modules=["q_proj"]), backend="lora_fused", options=QUICK)
    counts = []
    for length, names in ((6, MIX), (7, MIX), (7, MIX[::-1]), (7, sorted(MIX))):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fast(**prompt(length=length), adapter_names=names)
        counts.append(sum("lora_fused.compile(model)" in str(each.message) for each in caught))
    assert counts == [0, 0, 1, 0]
