"""A prepared model and a plain PEFT twin, through the same random steps. RUNS=2000 makes it long."""

import copy
import json
import os

import pytest
import torch
from hypothesis import stateful
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, precondition, rule
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import nn

import lora_fused
from peft_models import with_trained_overrides
from support import DEVICE, LENIENT, assert_close, randint, repeatable

ROWS = 4
TARGETS = [["up", "gate", "down"], ["up"], ["down"], ["down", "table"]]
OPTIMISERS = [
    lambda parameters: torch.optim.SGD(parameters, lr=0.2),
    lambda parameters: torch.optim.SGD(parameters, lr=0.2, momentum=0.5, foreach=True),
    lambda parameters: torch.optim.AdamW(parameters, lr=0.02, eps=0.01, fused=True),
]
WRITES = [
    lambda tensor: tensor.mul_(0.7),
    lambda tensor: tensor.data.view(-1)[:3].add_(0.25),
    lambda tensor: setattr(tensor, "data", tensor.data * -0.9),
]
numbers = st.integers(0, 99)  # each picks from a list that changes as the model does
unmerged = precondition(lambda self: not self.is_merged)


@st.composite
def configs(draw):
    targets = draw(st.sampled_from(TARGETS))
    return LoraConfig(
        r=draw(st.sampled_from([2, 1, 5])),
        lora_alpha=draw(st.sampled_from([2, 3])),
        target_modules=targets,
        modules_to_save=draw(st.sampled_from([None, ["head"]])),
        use_dora="table" not in targets and draw(st.booleans()),
        init_lora_weights=False,
    )


def pick(items, number):
    items = list(items)
    return items[number % len(items)]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(11, 16), nn.Linear(16, 3)
        self.up, self.gate, self.down = nn.Linear(16, 24), nn.Linear(16, 24), nn.Linear(24, 16)

    def forward(self, input_ids):
        x = self.table(input_ids)
        return self.head(x + self.down(self.up(x).tanh() * self.gate(x).sigmoid()))


def lora_layers(model):
    return [module for module in model.modules() if isinstance(module, LoraLayer)]


def damping(module, inputs, out):
    return out * 0.5


class Twins(stateful.RuleBasedStateMachine):
    folder = None

    @initialize(
        config=configs(), compiles=st.sampled_from([True, False, False]), room=st.sampled_from([None, 6])
    )
    def start(self, config, compiles, room):
        torch.compiler.reset()
        torch.manual_seed(0)
        self.plain = with_trained_overrides(get_peft_model(Model().to(DEVICE), config, "a0")).eval()
        self.fast, self.loaded, self.is_merged = copy.deepcopy(self.plain), 1, False
        self.aliases = {
            model: [each.data for each in model.parameters()] for model in (self.plain, self.fast)
        }
        self.hooks = []
        if compiles:
            lora_fused.compile(self.fast, room, room, options=LENIENT)
        else:
            lora_fused.prepare(self.fast, room, room)

    @property
    def names(self):
        return list(self.plain.peft_config)

    def both(self, step):
        for model in (self.plain, self.fast):
            step(model)

    def same(self, **routing):
        tokens = randint(0, 11, ROWS, 3)
        with torch.no_grad():
            assert_close(self.fast(tokens, **routing), self.plain(tokens, **routing), 3e-4)

    def save(self, config):
        with_trained_overrides(get_peft_model(Model(), config)).save_pretrained(self.folder)

    @unmerged
    @rule(config=configs())
    def load(self, config):
        self.save(config)
        name, self.loaded = f"a{self.loaded}", self.loaded + 1
        self.both(lambda model: model.load_adapter(self.folder, name))

    @unmerged
    @rule(config=configs(), change=st.sampled_from([{"init_lora_weights": "pissa", "r": 7}, {"r": 7}]))
    def fail_to_load(self, config, change):
        """The twin is spared: plain PEFT would be left half changed."""
        self.save(config)
        path = self.folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
        with pytest.raises((RuntimeError, ValueError, TypeError)):
            self.fast.load_adapter(self.folder, "broken")
        assert_close(self.fast.state_dict(), self.plain.state_dict(), 3e-4)

    @precondition(lambda self: len(self.names) > 1 and not self.is_merged)
    @rule(number=numbers)
    def delete(self, number):
        name = pick(self.names, number)
        if len(self.plain.active_adapters) > 1:  # PEFT's saved modules take only one successor
            self.switch(number)
        self.both(lambda model: model.delete_adapter(name))
        # PEFT finds no successor if the first layer had no other, and then refuses the next load.
        if self.plain.active_adapter == name or not self.plain.base_model.active_adapters:
            self.switch(0)

    @rule(number=numbers)
    def switch(self, number):
        name, self.is_merged = pick(self.names, number), False
        self.both(lambda model: model.set_adapter(name))

    @unmerged
    @rule(data=st.data())
    def stack(self, data):
        names = data.draw(st.lists(st.sampled_from(self.names), min_size=1, max_size=3, unique=True))
        if sum(bool(self.plain.peft_config[name].modules_to_save) for name in names) <= 1:  # or PEFT refuses
            self.both(lambda model: model.base_model.set_adapter(names))

    @rule()
    def merge_or_unmerge(self):
        self.both(lambda model: model.unmerge_adapter() if self.is_merged else model.merge_adapter())
        self.is_merged = not self.is_merged

    @unmerged
    @rule()
    def disable(self):
        with self.plain.disable_adapter(), self.fast.disable_adapter():
            self.same()

    @unmerged
    @rule(scale=st.sampled_from([0.5, 2.0]))
    def rescale(self, scale):
        self.both(lambda model: [layer.scale_layer(scale) for layer in lora_layers(model)])

    @unmerged
    @rule(number=numbers, value=st.sampled_from([0.25, 1.5]))
    def write_a_scale_in_place(self, number, value):
        def step(model):
            scales = pick(lora_layers(model), number).scaling
            for name, scale in list(scales.items()):
                if isinstance(scale, torch.Tensor):
                    scale.fill_(value)
                else:
                    scales[name] = torch.tensor(value, device=DEVICE)

        self.both(step)

    @unmerged
    @rule(number=numbers, write=st.sampled_from(WRITES))
    @torch.no_grad()
    def write_to_a_parameter(self, number, write):
        self.both(lambda model: write(pick(model.parameters(), number)))

    @unmerged
    @rule(number=numbers)
    def write_through_an_alias(self, number):
        self.both(lambda model: pick(self.aliases[model], number).mul_(0.8))

    @rule()
    def hold_a_state_dict(self):
        self.both(lambda model: self.aliases.update({model: list(model.state_dict().values())}))

    @rule(number=numbers)
    def add_a_hook(self, number):
        def called(model):
            modules = model.get_base_model().modules()
            return [module for module in modules if type(module).forward is not nn.Module.forward]

        self.both(lambda model: self.hooks.append(pick(called(model), number).register_forward_hook(damping)))

    @precondition(lambda self: self.hooks)
    @rule()
    def remove_the_hooks(self):
        while self.hooks:
            self.hooks.pop().remove()

    @rule(name=st.sampled_from(["up", "down", "table"]))
    def replace_a_layer_by_its_copy(self, name):
        if not self.hooks:  # a copy's hooks could not be removed
            self.both(
                lambda m: setattr(m.get_base_model(), name, copy.deepcopy(getattr(m.get_base_model(), name)))
            )

    @unmerged
    @rule(optimiser=st.sampled_from(OPTIMISERS))
    def train(self, optimiser):
        tokens = randint(0, 11, ROWS, 3)

        def step(model):
            model.base_model.set_adapter(model.active_adapters)  # loading freezes them
            model(tokens).sin().mean().backward()
            optimiser([each for each in model.parameters() if each.requires_grad]).step()
            model.zero_grad()

        self.both(step)
        assert_close(self.fast.state_dict(), self.plain.state_dict(), 3e-4)

    @unmerged
    @rule(data=st.data())
    def mixed_call(self, data):
        """PEFT refuses some mixes of saved modules, and all of DoRA, so the twin takes each row alone."""
        names = data.draw(st.lists(st.sampled_from([*self.names, "__base__"]), min_size=ROWS, max_size=ROWS))
        tokens, rows = randint(0, 11, ROWS, 3), []
        with torch.no_grad():
            for row, name in zip(tokens.split(1), names, strict=True):
                alone = copy.deepcopy(self.plain)
                if name == "__base__":
                    alone.base_model.disable_adapter_layers()
                else:
                    alone.set_adapter(name)
                rows.append(alone(row))
            try:
                got = self.fast(tokens, adapter_names=names)
            except ValueError as error:  # hooks leave a layer to PEFT's own code
                assert self.hooks and "when DoRA is enabled" in str(error)
            else:
                assert_close(got, torch.cat(rows), 3e-4)

    @invariant()
    def the_active_adapters_agree(self):
        self.same()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_random_use(tmp_path, monkeypatch):
    monkeypatch.setattr(Twins, "folder", tmp_path)

    settings, seed = repeatable(max_examples=int(os.environ.get("RUNS", "20")), stateful_step_count=20)
    stateful.run_state_machine_as_test(seed(Twins), settings=settings)
