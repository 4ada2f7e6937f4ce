"""The few operations that rules see, whatever the source's spelling."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from lora_fused_kernels.lora.table import Format
from lora_fused_kernels.routing import ERROR

from ..torch_internals import storage_id
from .sizes import Size, shape_of

MODULO = "modulo"  # beside `routing`'s meanings of an index: it counts round and round the table

# For each axis its labels, outermost first; none if it broadcasts.
LocalAxes = tuple[tuple[Hashable, ...], ...]


@dataclass(eq=False, repr=False, slots=True)
class Value:
    """A tensor's contents between two writes.

    A write that nothing else can see is read as its out-of-place form. Any other leaves an opaque value.
    """

    example: Any
    origin: fx.Node  # the call that it comes from
    position: int
    epoch: int  # how many changes of ambient state, such as autocast or grad mode, come before it
    op: Op | None = None  # None: opaque to the rules
    inputs: list[Value] = field(default_factory=list)
    users: list[Value] = field(default_factory=list)
    own_node: fx.Node | None = None  # None for a step inside one call, and for a write
    overwrites: Value | None = None  # the same tensor's earlier contents
    visible_write: Op | None = None  # the out-of-place form of a write that others can see
    contracts: bool = False  # it is a matmul's result, but for views, casts, scales and a bias
    identity: Hashable = None  # equal for integer tensors that are computed alike, and for equal slices
    is_tensor: bool = field(init=False)
    shape: tuple[Size, ...] = field(init=False)
    dtype: torch.dtype = field(init=False)
    memory: int | None = field(init=False)  # equal for aliases

    def __post_init__(self) -> None:
        self.hold(self.example)

    def hold(self, example: Any) -> None:
        """Rules ask for these facts all the time, and a fake tensor is slow to give them."""
        self.example, self.is_tensor = example, isinstance(example, torch.Tensor)
        if self.is_tensor:
            self.shape, self.dtype, self.memory = shape_of(example), example.dtype, storage_id(example)
        else:
            self.shape, self.dtype, self.memory = (), torch.float64, None

    @property
    def node(self) -> fx.Node | None:
        """What to read it from."""
        value = self
        while value.own_node is None and value.overwrites is not None:
            value = value.overwrites
        return value.own_node

    @property
    def device(self) -> torch.device:
        """XLA's tensors name one device both "xla" and "xla:0"."""
        device: torch.device = self.example.device
        return torch.device("xla", 0) if device.type == "xla" and device.index is None else device

    @property
    def is_constant(self) -> bool:
        """It is made again wherever it is needed."""
        return isinstance(self.op, Integers) or (isinstance(self.op, Iota) and self.own_node is None)

    @property
    def is_costly(self) -> bool:
        return self.contracts or isinstance(self.op, StoredLinear)

    @property
    def is_write(self) -> bool:
        return self.overwrites is not None and self.op is not None


@dataclass(frozen=True)
class Product:
    """An einsum. Permutations, broadcasts, element-wise products, sums and matmuls are all one of these."""

    operands: tuple[tuple[Value, LocalAxes], ...]
    result: LocalAxes
    sizes: dict[Hashable, Size]
    contracts: bool = False
    scale: float = 1.0

    @property
    def only_rearranges(self) -> bool:
        return len(self.operands) == 1 and not self.contracts and self.scale == 1


@dataclass(frozen=True)
class Reshape:
    """The same elements in the same order; copies and dropout in eval too."""

    source: Value


@dataclass(frozen=True)
class Cast:
    source: Value


@dataclass(frozen=True)
class Dropout:
    source: Value
    rate: float


@dataclass(frozen=True)
class Add:
    left: Value
    right: Value
    alpha: float = 1.0


@dataclass(frozen=True)
class AddAdapters:
    """The op of that name, which a prepared layer calls."""

    total: Value
    x: Value
    table: Value
    slots: Value
    weights: Value | None
    dtype: torch.dtype
    format: Format


@dataclass(frozen=True)
class StoredLinear:
    """`linear`, with a weight that is stored as those fields of a `Projection` say."""

    x: Value
    weight: Value
    bias: Value | None = None
    run_ends: Value | None = None
    codes: str = ""
    block_size: int = 0
    block_scales: tuple[Value, ...] = ()
    wrapper: Value | None = None  # the call whose tuple it is taken from


@dataclass(frozen=True)
class Where:
    """None stands for zero."""

    mask: Value
    if_true: Value | None
    if_false: Value | None


@dataclass(frozen=True)
class Gather:
    table: Value
    axis: int
    index: Value
    negative: str  # what an index below zero means, as `routing` names it


@dataclass(frozen=True)
class Lookup:
    """A gather that is no product: on several leading axes at once, or with a gradient of its own."""

    table: Value
    indices: tuple[Value, ...]
    negative: str
    padding_idx: int = -1
    by_frequency: bool = False


@dataclass(frozen=True)
class Select:
    """One entry of an axis, which it drops."""

    source: Value
    axis: int
    position: int


@dataclass(frozen=True)
class Concat:
    parts: tuple[Value, ...]
    axis: int


@dataclass(frozen=True)
class MaskedWrite:
    """`target` with the elements of `source`, in turn, where `mask` is true."""

    target: Value
    mask: Value
    source: Value
    uses_all: bool  # elements left over are an error


@dataclass(frozen=True)
class Scatter:
    """`target` with the rows `index` of its first axis replaced by `rows`, or increased by them."""

    target: Value
    index: Value
    rows: Value
    adds: bool
    negative: str


@dataclass(frozen=True)
class Function:
    """Element by element. "offset" is the first operand times the second, plus the third."""

    name: str
    operands: tuple[Value | float, ...]


@dataclass(frozen=True)
class AlongAxis:
    """softmax, log_softmax or logsumexp."""

    name: str
    source: Value
    axis: int


@dataclass(frozen=True)
class OneHot:
    index: Value
    negative: str = ERROR


@dataclass(frozen=True)
class Equals:
    left: Value
    right: Value | int


@dataclass(frozen=True)
class Iota:
    """`arange(n) // run`."""

    run: int = 1


@dataclass(frozen=True)
class Integers:
    values: tuple[int, ...]


@dataclass(frozen=True)
class Zeros:
    pass


Indexing = Gather | Lookup | Select | Concat | MaskedWrite | Scatter | OneHot
Op = (
    Product
    | Reshape
    | Cast
    | Dropout
    | Add
    | AddAdapters
    | StoredLinear
    | Where
    | Function
    | AlongAxis
    | Indexing
    | Equals
    | Iota
    | Integers
    | Zeros
)


def operands(op: Op) -> list[Value]:
    if isinstance(op, Product):
        return [value for value, _ in op.operands]
    if isinstance(op, Reshape | Cast):
        return [op.source]
    fields = (item if isinstance(item, tuple) else (item,) for item in vars(op).values())
    return [item for items in fields for item in items if isinstance(item, Value)]


def is_view(op: Op | None) -> bool:
    return isinstance(op, Reshape) or (isinstance(op, Product) and op.only_rearranges)


def views_and_casts(value: Value) -> list[Value]:
    """The value, then each source behind its views and casts."""
    trail = [value]
    while is_view(trail[-1].op) or isinstance(trail[-1].op, Cast):
        trail.append(trail[-1].inputs[0])
    return trail


def behind_views(value: Value) -> Value:
    return views_and_casts(value)[-1]


def widens(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether a cast between floating types loses nothing."""
    return source == target or target.itemsize > source.itemsize
