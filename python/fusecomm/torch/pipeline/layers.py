"""Cuts a sequence of layers into the parts of a pipeline."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import torch

from fusecomm.torch.pipeline.messages import call_with

_MOST_LAYERS = 4096


class Layers(torch.nn.Module):
    """Each layer's result goes to the next as it does between stages. They keep their numbers, and
    so the keys that they have in the state of a Sequential of all."""

    def __init__(self, layers: Sequence[torch.nn.Module], first_number: int = 0) -> None:
        super().__init__()
        for number, layer in enumerate(layers, first_number):
            self.add_module(str(number), layer)

    def forward(self, /, *arguments: Any, **keywords: Any) -> Any:
        first, *others = self._modules.values()
        assert first is not None
        value = first(*arguments, **keywords)
        for layer in others:
            value = call_with(layer, value, {})
        return value


def _weights_multiplied(layer: torch.nn.Module) -> float:
    """A table is only looked up, so its size says nothing of its time."""
    tables = (torch.nn.Embedding, torch.nn.EmbeddingBag)
    modules = (each for each in layer.modules() if not isinstance(each, tables))
    return sum(p.numel() for each in modules for p in each.parameters(recurse=False))


def _cheapest_cuts(costs: Sequence[float], parts: int) -> list[int]:
    before = torch.tensor([0, *costs], dtype=torch.float64, device="cpu").cumsum(0)
    is_run = torch.ones(len(before), len(before), dtype=torch.bool, device="cpu").triu(1)
    runs = (before - before[:, None]).where(is_run, math.inf)  # By start and end.
    heaviest = runs[0]
    for _ in range(parts - 1):
        heaviest = torch.maximum(heaviest[:, None], runs).amin(0)
    # Of the cuts with the lightest heaviest part, the most even.
    squares = runs.square().where(runs <= heaviest[-1], math.inf)
    total, starts = squares[0], []
    for _ in range(parts - 1):
        total, start = (total[:, None] + squares).min(0)
        starts.append(start)
    cuts = [len(costs)]
    for start in reversed(starts):
        cuts.append(int(start[cuts[-1]]))
    return [0, *reversed(cuts)]


def split_layers(
    layers: Iterable[torch.nn.Module], parts: int, costs: Sequence[float] | None = None
) -> list[Layers]:
    """Cuts a list of layers into parts, such that the costliest part costs the least.

    Args:
        layers: The model's layers, in order.
        parts: The number of parts, which is the stages times the chunks on each.
        costs: The cost of each layer, such as its measured time, which must be the same on all
            ranks. By default it is the number of the layer's parameters outside embeddings.

    Returns:
        A module for each part. Its layers keep the keys that they have in a Sequential of all.
    """
    listed = list(layers)
    if not 1 <= parts <= len(listed) <= _MOST_LAYERS:
        raise ValueError(
            f"{len(listed)} layers cannot be cut into {parts} parts; each part needs a layer, and "
            f"the limit is {_MOST_LAYERS} layers"
        )
    costs = list(map(_weights_multiplied, listed) if costs is None else costs)
    if len(costs) != len(listed) or not all(0 <= each < 1e100 for each in costs):
        raise ValueError(f"give a finite cost of at least 0 for each of the {len(listed)} layers")
    cuts = _cheapest_cuts(
        [float(each) for each in costs] if any(costs) else [1] * len(costs), parts
    )
    return [Layers(listed[start:end], start) for start, end in pairwise(cuts)]
