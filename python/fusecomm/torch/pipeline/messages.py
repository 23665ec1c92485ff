"""What one part of a pipeline hands the next: tensors in one buffer, and their description."""

import json
import math
from collections.abc import Mapping
from typing import Any

import torch

from fusecomm import _C
from fusecomm.torch import _compat
from fusecomm.torch.backend.errors import refusal
from fusecomm.torch.backend.tensors import tensor_at
from fusecomm.torch.pipeline.aliases import geometry_of, overlapping, span_of

_ALIGNMENT = 256


def call_with(function: Any, value: Any, keywords: Mapping[str, Any]) -> Any:
    """A tuple or list is positional arguments, a mapping is keywords, and anything else is one."""
    if isinstance(value, Mapping):
        return function(**value, **keywords)
    return function(*value if isinstance(value, tuple | list) else (value,), **keywords)


def _flatten(value: Any, tensors: list[torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_nested or value.is_quantized:
            raise TypeError("only dense tensors can pass between stages")
        number = next((i for i, each in enumerate(tensors) if each is value), len(tensors))
        tensors[number : number + 1] = [value]
        return {"tensor": number}
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {"dict": {key: _flatten(each, tensors) for key, each in value.items()}}
    if isinstance(value, tuple | list):
        kind = "tuple" if isinstance(value, tuple) else "list"
        return {kind: [_flatten(each, tensors) for each in value]}
    if value is None or isinstance(value, int | float | str):
        return value
    raise TypeError(
        f"a {type(value).__name__} cannot pass between stages; return tensors, numbers, strings "
        "or None, in tuples, lists or dicts"
    )


def _unflatten(structure: Any, tensors: list[torch.Tensor]) -> Any:
    if not isinstance(structure, dict):
        return structure
    ((kind, content),) = structure.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "dict":
        return {key: _unflatten(each, tensors) for key, each in content.items()}
    items = [_unflatten(each, tensors) for each in content]
    return tuple(items) if kind == "tuple" else items


def show(value: Any) -> str:
    """As in "(float32[2, 5], None)"."""
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if isinstance(value, Mapping):
        return f"({', '.join(f'{key}={show(each)}' for key, each in value.items())})"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(show, value))})"
    return repr(value)


class Codec:
    def __init__(self, device: torch.device, owner: object) -> None:
        self._device, self._owner = device, owner
        self._separated: list[tuple[torch.Tensor, int]] = []  # Aliases that are so no longer.

    def _view(self, address: int, dtype: torch.dtype, shape: list[int]) -> torch.Tensor:
        return tensor_at(address, math.prod(shape), dtype, self._device, self._owner).view(shape)

    def send(self, turn: _C.Turn, value: Any, keeps_aliases: bool = False) -> list[torch.Tensor]:
        """Returns the tensors that travel, and so get gradients."""
        given: list[torch.Tensor] = []
        tensors: list[torch.Tensor] = []
        structure, forms, end = _flatten(value, given), [], 0
        # For each given tensor: which one carries it, and how it lies there unless it is that one.
        sources: dict[int, Any] = {}
        separated: list[int] = []
        for group in overlapping(given) if keeps_aliases else ():
            span = span_of([given[number] for number in group])
            if span is None:
                separated += group
                continue
            for number in group:
                shape, strides, start = geometry_of(given[number])
                place = shape, strides, start - span.storage_offset()
                sources[number] = len(tensors), place, given[number].requires_grad
            tensors.append(span)
        for number in sorted(set(range(len(given))) - sources.keys()):
            sources[number] = len(tensors), None, True
            tensors.append(given[number])
        for each in tensors:
            dtype = str(each.dtype).removeprefix("torch.")
            forms.append((end, dtype, each.shape, each.requires_grad, each.device != self._device))
            end += -(-each.nbytes // _ALIGNMENT) * _ALIGNMENT
        output = turn.output(
            end, json.dumps([structure, forms, [sources[n] for n in range(len(given))], separated])
        )
        for each, (offset, *_) in zip(tensors, forms, strict=True):
            self._view(output + offset, each.dtype, list(each.shape)).copy_(each.detach())
        return tensors

    def receive(self, turn: _C.Turn) -> tuple[Any, list[torch.Tensor]]:
        """The value, and leaves for the gradients of its tensors."""
        address, description = turn.input()
        structure, forms, sources, separated = json.loads(description)
        leaves, copies = [], []
        for offset, dtype, shape, requires_grad, is_on_host in forms:
            leaf = self._view(address + offset, getattr(torch, dtype), shape).detach()
            leaves.append(leaf.requires_grad_(requires_grad))
            # The runner reuses its buffer, and the model may keep or change its input.
            copies.append(leaf.to("cpu" if is_on_host else leaf.device, copy=True))
        tensors = []
        for number, place, has_gradient in sources:
            carrier = copies[number] if has_gradient else copies[number].detach()
            tensors.append(carrier if place is None else carrier.as_strided(*place))
        self._separated = [(tensors[n], _compat.version_of(tensors[n])) for n in separated]
        return _unflatten(structure, tensors), leaves

    def check_unchanged(self) -> None:
        """After the part has run on what it received."""
        separated, self._separated = self._separated, []
        if any(_compat.version_of(tensor) != version for tensor, version in separated):
            raise refusal(
                "a part has changed an input in place that shares its memory with another, through "
                "a custom Function, a hook or another dtype. That cannot pass between stages; "
                "return clones, or one of the two"
            )
