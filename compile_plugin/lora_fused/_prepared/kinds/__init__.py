"""The kinds of adapted layer. To add one, write its module and list it here."""

from torch import nn

from .convolution import Convolution
from .dora import Dora
from .embedding import EmbeddingLora
from .experts import Experts
from .kind import Kind
from .linear import LinearLora
from .parameter import LinearParameter
from .saved_module import SavedModule
from .trained_tokens import TrainedTokens

KINDS: tuple[type[Kind], ...] = (
    Dora, LinearLora, Convolution, EmbeddingLora, Experts, LinearParameter, SavedModule, TrainedTokens, Kind,
)  # fmt: skip


def kind_of(layer: nn.Module) -> type[Kind]:
    """The first that claims it. The last claims all, and leaves them to PEFT's own code."""
    return next(kind for kind in KINDS if kind.claims(layer))
