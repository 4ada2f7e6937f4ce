"""A model's adapted layers and adapters, kept in step with whatever is done to the model.

What was read of the module tree, of each layer and of each adapter in each layer is watched apart. So a
change costs only the reading of what it touched, and a call looks only at the adapters that it uses.
"""

import contextlib
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn

from ..._compat import eager, peft
from ..kinds import kind_of
from ..kinds.kind import Reading, Reason
from ..kinds.lora import Lora
from ..store import slots
from ..store.slots import Room, Writes
from ..store.watch import Snapshot, Watch, distrust_contents
from ..subclassing import has_own_forward, plain_class, state_of
from . import layers
from .layers import LayerState, Settings
from .routing import Shared
from .switching import Walked

_SWITCHED = Reason("its adapters are switched or merged unlike the other layers'", only_in_mixes=True)
_PRE_HOOK = Reason("it has a forward pre-hook, which may write to its adapters", only_in_mixes=True)
_OFFLOADED = Reason("its adapters are offloaded when the model's call starts")
_HOST = torch.device("cpu")


@contextlib.contextmanager
def bookkeeping() -> Iterator[None]:
    """What is made here outlives the caller's mode."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class Adapter:
    def __init__(self) -> None:
        self.watch: Watch[LayerState] = Watch()
        self.readings: dict[LayerState, Reading] = {}
        self.reasons: dict[LayerState, Reason] = {}
        self.rescalings = 0  # new numbers as its scales, which leave its watch as it is
        self._traits: dict[str, int] = {}

    def most(self, trait: str) -> int:
        """A field of its readings, at its largest."""
        if trait not in self._traits:
            self._traits[trait] = max((getattr(each, trait) for each in self.readings.values()), default=0)
        return self._traits[trait]

    def trains(self) -> bool:
        return any(each.requires_grad for own in self.readings.values() for each in own.parameters)

    def forget(self, state: LayerState) -> None:
        self._traits.clear()
        self.watch.drop(state)
        self.readings.pop(state, None)
        self.reasons.pop(state, None)


class Inventory:
    def __init__(self, model: nn.Module) -> None:
        self.shared = Shared()
        self.room = Room()
        self.max_rank: int | None = None  # as the user gave it
        self.slot_of: dict[str, int] = {}
        self.adapters: dict[str, Adapter] = defaultdict(Adapter)
        self.modules: dict[str, nn.Module] = {}  # down to the adapted layers
        self.states: list[LayerState] = []
        self.unrouted: dict[LayerState, Reason] = {}
        self.active: list[str] = []  # in the order in which they apply
        self.disabled = False
        self.mix_refusal: str | None = None
        self.device = torch.device("cpu")
        self.has_hooks = False  # on any module that the compiled code may call
        self.was_called = False
        self.changes = 0  # it counts up whenever a layer, its settings or an adapter is read anew
        self.just_read: set[str] = set()  # adapters that no call has used since
        self._model = model
        self._walked: Walked | None = None
        self._tree: Snapshot | None = None
        self._hooks: Snapshot | None = None
        self._layers: Watch[LayerState] = Watch()
        self._settings: Watch[LayerState] = Watch()  # what `set_adapters` writes to, even for new strengths
        self._applied: set[str] = set()  # by any layer, in a call without a mix
        self._unlike: list[LayerState] = []
        self._unsettled: list[tuple[LayerState, str]] = []
        self._is_stale = False  # what is derived from all layers together
        self._growth: list[str] = []

    def keep_up(self, names: Collection[str] | None, quietly: bool = False) -> None:
        """With the layers, and with these adapters. None stands for those that apply without a mix."""
        quietly |= not self.states or not self.was_called  # the next call compiles anyway
        if self._tree is None or not self._tree.holds():
            self._list_layers()
        if not self.states:
            self.device = next((each.device for each in self._model.parameters()), self.device)
        for state in self._layers.changed():
            self._read_layer(state)
        if changed := self._settings.changed():
            self._read_settings(changed)
        if self._is_stale:
            self._read_switches()
        troubled = (
            [name for name, adapter in self.adapters.items() if adapter.reasons] if self.unrouted else []
        )
        for name in self.adapters.keys() & {*(self._applied if names is None else names), *troubled}:
            for state in self.adapters[name].watch.changed():
                self._read_adapter(state, name)
        if self._unsettled or self._is_stale:
            self._settle()
        if self._hooks is None or not self._hooks.holds():
            self._find_hooks()
        growth, self._growth = self._growth, []
        if growth and not quietly:
            warnings.warn(
                f"lora_fused: the room for adapters grew to {' and '.join(growth)}, so the model compiles "
                "once more. Reserve room with max_adapters and max_rank, and load an adapter for each target "
                "module before the first call.",
                stacklevel=2,
            )

    def reserve(self, count: int | None, rank: int | None) -> None:
        """Room for so many adapters of such a rank. None keeps the room, or takes what is loaded."""
        distrust_contents()
        self.keep_up(list(self.adapters), quietly=True)
        ranks = (own.needs.rank for adapter in self.adapters.values() for own in adapter.readings.values())
        if count is not None and count < len(self.adapters):
            raise ValueError(f"max_adapters: expected at least the {len(self.adapters)} loaded, got {count}")
        if rank is not None and rank < (widest := max(ranks, default=0)):
            raise ValueError(f"max_rank: expected at least the largest loaded rank, {widest}, got {rank}")
        room = self.room._replace(adapters=count or self.room.adapters, rank=rank or self.room.rank)
        if room != self.room or rank not in (None, self.max_rank):
            widths = (
                vars(state.layer).get(f"{side}_features") or 1
                for state in self.states
                for side in ("in", "out")
            )
            slots.check_fit(room, max(widths, default=1), self.device)
            self.room, self.max_rank = room, rank or self.max_rank
            for state in self.states:
                state.reset()
            self.keep_up((), quietly=True)

    def release(self) -> None:
        for state in self.states:
            self._drop(state)
        self.states, self._tree = [], None

    def all_modules(self) -> Iterator[tuple[str, nn.Module]]:
        """As `named_modules()`, with no new walk unless a module has come or gone."""
        if self._walked is None or not self._walked.seen.holds():
            self._walked = Walked.of(self._model)
        return iter(self._walked.modules)

    def base_parameters(self) -> Iterator[Tensor]:
        holders = map(peft.base_of, self.modules.values())
        return (
            each for holder in holders for each in eager.parameters_of(holder).values() if each is not None
        )

    def offloaded(self, inputs: object) -> dict[LayerState, Reason]:
        """Those whose adapters wait on the host, for a hook on their block to fetch them during the call."""
        if all(each.is_cpu for each in eager.tensors_in(inputs, 0)):
            return {}
        return {
            state: _OFFLOADED
            for state in self.states
            if state.slot_of and isinstance(state.kind, Lora) and state.kind.device == _HOST
        }

    def forgive_reads(self, names: Collection[str]) -> None:
        """After a call. The base's address is taken for each, and an adapter's only when it is stored."""
        self._layers.whole().forgive_reads()
        for name in self.just_read & self.adapters.keys() & {*names}:
            self.adapters[name].watch.whole().forgive_reads()
        self.just_read.difference_update(names)

    def _list_layers(self) -> None:
        self.modules, tree = dict(peft.outer_modules(self._model)), Snapshot()
        paths = {module: path for path, module in self.modules.items() if peft.is_adapted(module)}
        parents = (m for m in self.modules.values() if m not in paths or isinstance(m, peft.ParameterWrapper))
        tree.dicts(*map(eager.children_of, parents))
        known = set(self.states)
        self.states = [layers.adopt(layer, path, self.shared) for layer, path in paths.items()]
        for state in known.difference(self.states):
            self._drop(state)
        for state in [state for state in self.states if state not in known]:
            self._read_layer(state)
        if (more := len(self.states) - len(known)) > 0:
            self._growth.append(f"{more} more layers")
        self._tree, self._hooks, self._is_stale = tree, None, True

    def _find_hooks(self) -> None:
        outside = peft.down_to_core(self._model)
        called = [module for module in self.modules.values() if module not in outside]
        for state in self.states:
            called += (state.layer if state in self.unrouted else peft.base_of(state.layer)).modules()
        self._hooks, self.has_hooks = Snapshot(), any(map(eager.has_hooks, called))
        self._hooks.hooks(*called)

    def _drop(self, state: LayerState) -> None:
        self._layers.drop(state)
        self._settings.drop(state)
        for adapter in self.adapters.values():
            adapter.forget(state)
        if state_of(state.layer) is state:
            layers.dismiss(state.layer)

    def _note_settings(self, state: LayerState, settings: Settings) -> None:
        attributes, state.settings = vars(state.layer), settings
        self._settings[state] = seen = Snapshot()
        seen.dicts(attributes, *[attributes.get("scaling", {})] * isinstance(state.kind, Lora))
        seen.lists(*map(attributes.get, peft.SWITCHES))

    def _rescale(self, state: LayerState, writes: Writes) -> None:
        for name in state.kind.rescale(writes) if state.kind.is_plain_sum else ():
            self.adapters[name].rescalings += 1
            if state.kind.copies_scales:
                state.ready.clear()

    @bookkeeping()
    def _read_settings(self, states: list[LayerState]) -> None:
        """New scales cost one upload for all layers. Any other change has its layer read anew."""
        writes, others = Writes(), []
        self.changes += 1
        try:
            for state in states:
                is_plain, settings = state.kind.is_plain_sum, Settings.of(state.layer)
                self._rescale(state, writes)
                if is_plain and state.settings and state.settings.are_like(settings):
                    self._note_settings(state, settings)
                else:
                    others.append(state)
        finally:
            slots.make_writes(writes)
        for state in others:
            self._read_layer(state)

    @bookkeeping()
    def _read_layer(self, state: LayerState) -> None:
        layer = state.layer
        self.changes += 1
        if state_of(layer) is not state:  # another model that shares it was prepared
            self._list_layers()
            return
        if type(state.kind) is not kind_of(layer):
            state.reset()
        if isinstance(layer, peft.LoraLayer) and layer.disable_adapters and layer.merged:
            layer.unmerge()  # as PEFT's forward would
        layers.notice_scales(state)
        self._layers[state] = seen = Snapshot()
        self._note_settings(state, Settings.of(layer))
        seen.dicts(eager.children_of(layer), state.resets)
        seen.hooks(layer)
        reason = state.kind.check_layer(seen) or (_PRE_HOOK if eager.has_pre_hooks(layer) else None)
        state.own_reason = Reason("its forward has been replaced") if has_own_forward(layer) else reason
        self._rescale(state, writes := Writes())
        slots.make_writes(writes)
        before, state.made_of = state.made_of, state.kind.adapters()
        for name in {*state.made_of, *(before or self.adapters)}:
            if name not in before or not _are_same(before[name], state.made_of.get(name)):
                self._read_adapter(state, name)
        switches = (
            state.own_reason,
            id(peft.base_of(layer)),
            [*state.made_of],
            str([*map(vars(layer).get, peft.SWITCHES)]),
        )
        self._is_stale |= switches != state.switches or isinstance(layer, peft.Wrapper)
        state.switches = switches
        state.ready.clear()

    @bookkeeping()
    def _read_adapter(self, state: LayerState, name: str) -> None:
        adapter = self.adapters[name]
        reason = adapter.reasons.get(state)
        self.changes += 1
        adapter.forget(state)
        state.switched = None  # which would keep the old weights alive
        if name in state.made_of:
            adapter.watch[state] = seen = Snapshot()
            if isinstance(found := state.kind.check(name, seen), Reason):
                adapter.reasons[state] = found
            else:
                adapter.readings[state] = found
        self._is_stale |= reason != adapter.reasons.get(state) or name not in state.made_of
        self._unsettled.append((state, name))
        self.just_read.add(name)

    @bookkeeping()
    def _settle(self) -> None:
        """Find room for what was read, and store it."""
        self._walked = None  # which would keep what has gone alive
        for name in [name for name, own in self.adapters.items() if not own.readings and not own.reasons]:
            del self.adapters[name]
        read = [
            (s, n, self.adapters[n].readings.get(s) if n in self.adapters else None)
            for s, n in self._unsettled
        ]
        needs = [Room(len(self.adapters)), *(reading.needs for *_, reading in read if reading)]
        room = self.room.grown_to(Room(*map(max, zip(*needs, strict=True))))
        words = ("{} adapters", "rank {}", "{} trainable tokens")
        self._growth += [
            text.format(new) for text, old, new in zip(words, self.room, room, strict=True) if new > old
        ]
        wider = [(own.needs.rank, s) for s, _, own in read if own and own.needs.rank > s.kind.rank]
        stacked = [rank for rank, s in wider if s.kind.has_stacked and rank > (self.max_rank or 0)]
        if stacked and room.rank == self.room.rank:
            self._growth.append(f"rank {max(stacked)} in some layers")
        for rank, state in wider:
            state.kind.rank = max(state.kind.rank, rank)
        for state in self.states if room != self.room else ():
            state.ready.clear()
        self._is_stale |= room != self.room
        self.room, self.slot_of = room, slots.assign(self.slot_of, self.adapters, room.adapters)
        for state, name, reading in sorted(
            read, key=lambda each: each[2] is not None
        ):  # slots are freed first
            if reading is not None:
                state.slot_of[name] = self.slot_of[name]
                state.kind.put(self.slot_of[name], name)
            elif name in state.slot_of:
                state.kind.put(state.slot_of.pop(name), None)
            state.ready.clear()
        held = (own.parameters for adapter in self.adapters.values() for own in adapter.readings.values())
        self.device = next((each[0].device for each in held if each), self.device)
        if self._is_stale:
            self._find_unrouted()
        self._unsettled, self._is_stale = [], False

    def _read_switches(self) -> None:
        """One routing serves all layers, so a layer that is switched unlike the others keeps PEFT's way."""
        applied = {state: state.kind.applied() for state in self.states}
        self._applied = {name for names in applied.values() for name in names}
        lora = {s: names for s, names in applied.items() if isinstance(s.layer, peft.LoraLayer)}
        self.disabled = all(state.layer.disable_adapters for state in lora)
        orders = Counter(tuple(state.layer.active_adapters) for state, names in lora.items() if names)
        usual, in_use = (
            max(orders, key=orders.__getitem__, default=()),
            dict.fromkeys(n for own in lora.values() for n in own),
        )
        self.active = [
            *(name for name in usual if name in in_use),
            *(name for name in in_use if name not in usual),
        ]
        self._unlike = [
            state
            for state, names in lora.items()
            if names != [name for name in self.active if name in state.made_of]
            or state.layer.disable_adapters != self.disabled
        ]

    def _find_unrouted(self) -> None:
        reasons = dict.fromkeys(self._unlike, _SWITCHED)
        for adapter in self.adapters.values():
            reasons |= adapter.reasons
        for state in self.states:
            if reason := state.own_reason or reasons.get(state) or state.kind.check_room(self.room.adapters):
                reasons[state] = reason
        # The wrappers around one module compute together, and PEFT's code for them is slow without a mix too.
        of_module = {
            peft.base_of(state.layer): Reason(reason.text)
            for state, reason in reasons.items()
            if isinstance(state.layer, peft.ParameterWrapper)
        }
        self.unrouted, self.mix_refusal, self._hooks = {}, None, None
        for state in self.states:
            layer = state.layer
            if reason := (of_module and of_module.get(peft.base_of(layer))) or reasons.get(state):
                self.unrouted[state] = reason
                state.usual = state.operands = None
                state.ready.clear()
            if isinstance(layer, peft.LoraLayer) and layer.merged:
                self.mix_refusal = "adapters are merged into the base weights; call unmerge_adapter() first"
            elif reason and (has_own_forward(layer) or not peft.can_mix(plain_class(layer))):
                self.mix_refusal = f"PEFT cannot mix adapters in {state.path}: {reason.text}"


def _are_same(old: tuple[object, ...], new: tuple[object, ...] | None) -> bool:
    """Numbers by their value, and all else by identity."""
    pairs = zip(old, new or (), strict=False)
    return new is not None and all(a is b or (type(a) is type(b) is float and a == b) for a, b in pairs)
