"""Whose image, video or audio each entry of a tower's input is, going by the placeholders in the prompts."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..kinds.rows import Unit

VISION, AUDIO = "vision", "audio"
# Beside the medium itself, such an input says that its items may give unlike numbers of tokens.
_ABOUT_MEDIA = re.compile(r"image|pixel|video|patch|aspect|spatial|tile|size|feature")


class _Medium(NamedTuple):
    name: str
    tower: str
    key: str
    dims: int  # of its input, unless that is packed patches


_MEDIA = (
    _Medium("image", VISION, "pixel_values", 4),
    _Medium("video", VISION, "pixel_values_videos", 5),
    _Medium("audio", AUDIO, "input_features", 3),
)


class Owners(NamedTuple):
    items: Tensor  # for each unit, its item of `adapter_names`
    unit: Unit
    folded: tuple[Tensor, ...] = ()  # videos, whose frames a layer may fold into the first axis


def towers_with_input(kwargs: Mapping[str, object]) -> set[str]:
    return {medium.tower for medium in _MEDIA if kwargs.get(medium.key) is not None}


def owners_by_tower(
    config: object, tokens: Tensor, owners: Tensor, kwargs: Mapping[str, object]
) -> dict[str, Owners]:
    """`owners` has one for each of the `tokens`. A tower is left out unless the inputs show its owners."""
    given = [medium for medium in _MEDIA if isinstance(kwargs.get(medium.key), Tensor)]
    found: dict[str, Owners | None] = {}
    if any(map(_is_another_medium, kwargs.items())):
        return {}  # it may pass through the same tower
    for medium in given:
        placeholder = getattr(config, f"{medium.name}_token_id", None)
        # A tower that runs for images and again for videos cannot tell which run is which.
        if placeholder is not None and sum(other.tower == medium.tower for other in given) == 1:
            found[medium.tower] = _owners_of(medium, (tokens == placeholder).cpu(), owners, kwargs)
    return {tower: own for tower, own in found.items() if own is not None}


def _is_another_medium(item: tuple[str, object]) -> bool:
    key, value = item
    is_known = "mask" in key or key == "inputs_embeds" or any(key == medium.key for medium in _MEDIA)
    return not is_known and isinstance(value, Tensor) and value.is_floating_point() and value.dim() > 2


def _owners_of(medium: _Medium, held: Tensor, owners: Tensor, kwargs: Mapping[str, object]) -> Owners | None:
    values, grid = kwargs[medium.key], kwargs.get(grid_key := f"{medium.name}_grid_thw")
    assert isinstance(values, Tensor)
    by_token = owners[held]
    if not len(values) or not len(by_token):
        return None
    tensors = {key for key, value in kwargs.items() if isinstance(value, Tensor | list)}
    is_regular = not any(map(_ABOUT_MEDIA.search, tensors - {medium.key, grid_key}))
    if isinstance(grid, Tensor):
        patches = grid.prod(-1).cpu()
        fits = is_regular and values.dim() == 2 and len(values) == patches.sum()
        return Owners(by_token, Unit.PATCHES) if fits and _divided(by_token, patches) is not None else None
    if values.dim() != medium.dims:
        return None
    goes_on = torch.zeros_like(held)
    goes_on[:, 1:] = held[:, :-1] & (owners[:, :-1] == owners[:, 1:])
    items: Tensor | None = owners[held & ~goes_on]  # one for each run of placeholders
    if items is not None and len(items) != len(values):
        are_alike = is_regular and medium.tower == VISION
        items = (
            _divided(by_token, torch.ones(len(values), dtype=torch.int64, device="cpu"))
            if are_alike
            else None
        )
    return None if items is None else Owners(items, Unit.MEDIA, (values,) * (medium.name == "video"))


def _divided(by_token: Tensor, shares: Tensor) -> Tensor | None:
    """The owner of each item, if items take these shares of the placeholders and none has two owners."""
    sizes = shares * len(by_token)
    if (sizes % shares.sum()).any():
        return None
    ends = (sizes := sizes // shares.sum()).cumsum(0)
    first, last = by_token[ends - sizes], by_token[ends - 1]
    return first if torch.equal(first, last) else None
