"""A prepared model and a plain PEFT twin, through the same random steps. RUNS=200 makes it long."""

import copy
import os

import pytest
import torch
from hypothesis import stateful
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, precondition, rule
from peft import LoraConfig, get_peft_model
from torch import nn

import lora_fused
from peft_models import with_trained_overrides
from support import DEVICE, QUICK, assert_close, randint, repeatable

ROWS = 4
configs = st.builds(
    LoraConfig,
    r=st.sampled_from([2, 1, 5]),
    lora_alpha=st.sampled_from([2, 3]),
    target_modules=st.sampled_from([["up", "gate", "down"], ["up"], ["down", "table"]]),
    modules_to_save=st.sampled_from([None, ["head"]]),
    init_lora_weights=st.just(False),
)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(11, 16), nn.Linear(16, 3)
        self.up, self.gate, self.down = nn.Linear(16, 24), nn.Linear(16, 24), nn.Linear(24, 16)

    def forward(self, input_ids):
        x = self.table(input_ids)
        return self.head(x + self.down(self.up(x).tanh() * self.gate(x).sigmoid()))


class Twins(stateful.RuleBasedStateMachine):
    folder = None

    @initialize(
        config=configs, compiles=st.sampled_from([True, False, False]), room=st.sampled_from([None, 6])
    )
    def start(self, config, compiles, room):
        torch.compiler.reset()
        torch.manual_seed(0)
        self.plain = with_trained_overrides(get_peft_model(Model().to(DEVICE), config, "a0")).eval()
        self.fast, self.loaded, self.is_merged = copy.deepcopy(self.plain), 1, False
        if compiles:
            lora_fused.compile(self.fast, room, room, options=QUICK)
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
            assert_close(self.fast(tokens, **routing), self.plain(tokens, **routing))

    @precondition(lambda self: not self.is_merged)
    @rule(config=configs)
    def load(self, config):
        with_trained_overrides(get_peft_model(Model(), config)).save_pretrained(self.folder)
        name, self.loaded = f"a{self.loaded}", self.loaded + 1
        self.both(lambda model: model.load_adapter(self.folder, name))

    @precondition(lambda self: len(self.names) > 1 and not self.is_merged)
    @rule(data=st.data())
    def delete(self, data):
        name = data.draw(st.sampled_from(self.names))
        self.both(lambda model: model.delete_adapter(name))
        if self.plain.active_adapter == name:  # PEFT finds no successor if the first layer had no other
            self.both(lambda model: model.set_adapter(self.names[0]))

    @rule(data=st.data())
    def switch(self, data):
        name, self.is_merged = data.draw(st.sampled_from(self.names)), False
        self.both(lambda model: model.set_adapter(name))

    @rule()
    def merge_or_unmerge(self):
        self.both(lambda model: model.unmerge_adapter() if self.is_merged else model.merge_adapter())
        self.is_merged = not self.is_merged

    @precondition(lambda self: not self.is_merged)
    @rule()
    def disable(self):
        with self.plain.disable_adapter(), self.fast.disable_adapter():
            self.same()

    @precondition(lambda self: not self.is_merged)
    @rule(scale=st.sampled_from([0.5, 2.0]))
    def rescale(self, scale):
        self.both(lambda model: [m.scale_layer(scale) for m in model.modules() if hasattr(m, "scale_layer")])

    @precondition(lambda self: not self.is_merged)
    @rule()
    def train(self):
        tokens = randint(0, 11, ROWS, 3)

        def step(model):
            model.set_adapter(model.active_adapter)  # loading freezes it
            model.zero_grad()
            model(tokens).sin().mean().backward()
            torch.optim.SGD(model.parameters(), lr=0.2).step()

        self.both(step)
        assert_close(self.fast.state_dict(), self.plain.state_dict())

    @precondition(lambda self: not self.is_merged)
    @rule(data=st.data())
    def mixed_call(self, data):
        """PEFT refuses some mixes of saved modules, so the twin takes each row alone."""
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
            assert_close(self.fast(tokens, adapter_names=names), torch.cat(rows))

    @invariant()
    def the_active_adapter_agrees(self):
        self.same()


@pytest.mark.filterwarnings("ignore")
def test_random_use(tmp_path, monkeypatch):
    monkeypatch.setattr(Twins, "folder", tmp_path)

    settings, seed = repeatable(max_examples=int(os.environ.get("RUNS", "4")), stateful_step_count=15)
    stateful.run_state_machine_as_test(seed(Twins), settings=settings)
