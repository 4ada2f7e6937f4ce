"""The one module that launches kernels."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import torch
import triton
from triton.runtime.errors import OutOfResources

from .compiling import allow_overflow_in_vectors
from .hardware import Hardware

T = TypeVar("T")
R = TypeVar("R")
_LEAST_SHARED_MEMORY = 4096
_MOST_REMEMBERED = 4096  # each token count is a kind of its own
_remembered: dict[Hashable, Any] = {}

allow_overflow_in_vectors()


def launch(kernel: Any, programs: int, device: torch.device, *args: Any, **options: Any) -> Any:
    """Returns the build that ran, on a GPU."""
    if programs == 0:
        return None
    if not options.get("launch_pdl"):
        options.pop("launch_pdl", None)  # AMD's backend rejects the keyword itself
    if device.type == "meta":
        kernel.warmup(*args, grid=(programs,), **options)[programs, 1, 1]  # indexing builds its launcher
        return None
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return kernel[(programs,)](*args, **options)
    return kernel[(programs,)](*args, **options)


class Launcher:
    """A launch that is repeated, with equal integers and with tensors of equal `kinds_of`.

    It goes straight to the first one's build, as Inductor does: Triton's own search for it takes longer
    than a decode kernel runs.
    """

    def __init__(self, kernel: Any, programs: int, device: torch.device, **options: Any) -> None:
        self._kernel, self._programs, self._device, self._options = kernel, programs, device, options
        self._run: Any = None

    def __call__(self, *args: Any) -> None:
        if self._run is not None and self._index == torch.cuda.current_device():
            self._run(self._programs, 1, 1, self._stream(self._index), *self._head, *args, *self._constants)
            return
        built = launch(self._kernel, self._programs, self._device, *args, **self._options)
        if self._device.type == "cuda" and built is not None:
            self._index: int = self._device.index
            self._stream: Callable[[int], int] = triton.runtime.driver.active.get_current_stream
            self._head: tuple[Any, ...] = (
                built.function,
                built.packed_metadata,
                None,
                None,
                None,
            )  # no hooks
            names = self._kernel.arg_names[len(args) :]
            self._constants: tuple[Any, ...] = tuple(self._options[name] for name in names)
            self._built, self._run = built, built.run  # the build owns the function


def kinds_of(tensors: Iterable[torch.Tensor | None]) -> tuple[Any, ...]:
    """All that a plan or a build may learn from them, but for their device."""
    return tuple([t if t is None else (t.shape, t.stride(), t.dtype, t.data_ptr() % 16) for t in tensors])


def remembered(kind: Hashable, make: Callable[[], T]) -> T:
    """What `make` gave the first time for this kind of call. It must hold no tensor."""
    made: T | None = _remembered.get(kind)
    if made is None:
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        made = _remembered[kind] = make()
    return made


def within_limits(card: Hardware, attempt: Callable[[Hardware], R]) -> R:
    """Plan and launch for this card, and for ever smaller ones for as long as a kernel does not load.

    `fit` only estimates: the shared and tensor memory that a build takes are the compiler's choice.
    """
    while True:
        try:
            return attempt(card)
        except OutOfResources:
            if card.shared_memory <= _LEAST_SHARED_MEMORY:
                raise
            card = card._replace(shared_memory=card.shared_memory // 2, has_gluon_gemm=False)


def run_planned(kind: Hashable, card: Hardware, plan: Callable[[Hardware], T], run: Callable[[T], R]) -> R:
    """With the first plan that loaded for this kind of call. `run` may be cut short and begun again."""
    if (known := _remembered.get(kind)) is not None:
        return run(known)

    def attempt(card: Hardware) -> R:
        result = run(made := plan(card))
        remembered(kind, lambda: made)
        return result

    return within_limits(card, attempt)
