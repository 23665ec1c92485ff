"""Outputs of a part that overlap in memory, so that a change of one must show in the others."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from fusecomm.torch import _compat


class Geometry(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start: int

    @property
    def end(self) -> int:
        return (
            self.start + 1 + sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True))
        )


def geometry_of(tensor: torch.Tensor) -> Geometry:
    return Geometry(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


def _in_bytes(tensor: torch.Tensor) -> Geometry:
    (shape, strides, start), size = geometry_of(tensor), tensor.itemsize
    return Geometry((*shape, size), (*(each * size for each in strides), 1), start * size)


@functools.lru_cache(maxsize=256)
def _overlap(a: Geometry, b: Geometry) -> bool:
    """Not so for slices that only interleave, such as those of chunk()."""
    if a.end <= b.start or b.end <= a.start:
        return False
    start = min(a.start, b.start)
    marks = torch.zeros(max(a.end, b.end) - start, dtype=torch.bool, device="cpu")
    unexpanded = [1 if stride == 0 else n for n, stride in zip(a.shape, a.strides, strict=True)]
    marks.as_strided(unexpanded, a.strides, a.start - start).fill_(True)
    return bool(marks.as_strided(b.shape, b.strides, b.start - start).any())


def overlapping(tensors: Sequence[torch.Tensor]) -> list[list[int]]:
    """The numbers of those that are connected by overlaps, group by group."""
    storages = [each.untyped_storage().data_ptr() if each.numel() else 0 for each in tensors]
    if len(set(storages)) == len(storages):
        return []
    groups: list[list[int]] = []
    for new in (number for number, storage in enumerate(storages) if storage):
        touched = [
            group
            for group in groups
            if storages[group[0]] == storages[new]
            and any(_overlap(_in_bytes(tensors[old]), _in_bytes(tensors[new])) for old in group)
        ]
        groups = [group for group in groups if group not in touched] + [sum(touched, []) + [new]]
    return [group for group in groups if len(group) > 1]


def _is_plain_view(view: torch.Tensor, base: torch.Tensor) -> bool:
    """Whether its gradient reaches the base unchanged, which a gradient reversal's does not."""
    if view is base:
        return True
    if not base.requires_grad or view.retains_grad or _compat.has_gradient_hooks(view):
        return False
    node, goal = view.grad_fn, get_gradient_edge(base).node
    while node is not None and node is not goal and not isinstance(node, BackwardCFunction):
        node = node.next_functions[0][0] if node.next_functions else None
    return node is goal


def span_of(views: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """A flat tensor over them all, of which the next part can make them again; if there is one."""
    differentiable = [each for each in views if each.requires_grad]
    first = (differentiable or views)[0]
    base = first if _compat.base_of(first) is None else _compat.base_of(first)
    if any(
        each.dtype != base.dtype or each.is_conj() or each.is_neg() for each in views
    ) or not all(_is_plain_view(each, base) for each in differentiable):
        return None
    start = min(geometry_of(each).start for each in views)
    end = max(geometry_of(each).end for each in views)
    span: torch.Tensor = base.as_strided([end - start], [1], start)
    return span if differentiable else span.detach()
