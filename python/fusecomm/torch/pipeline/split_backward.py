"""A backward pass in two halves: the gradients of a stage's inputs now, and its weights' later.

The first half runs the nodes that lead to the inputs, and keeps what flows into those among them
that also lead to a weight. The second calls just those again, for their other outputs. No gradient
is computed twice, no hook runs twice, and each weight accumulates once.
"""

import functools
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge

from fusecomm.torch import _compat

Gradients = Sequence[torch.Tensor | None]

# They allow neither autograd.grad() nor a second pass.
_INDIVISIBLE = ("CheckpointFunctionBackward", "CompiledFunctionBackward")


def _leading_to(inputs: set[Any], roots: list[Any]) -> tuple[dict[Any, Any], set[Any]]:
    """The nodes from which an input can be reached, with their edges; and all the nodes."""
    leading: dict[Any, Any] = dict.fromkeys(inputs, ())
    seen = set(inputs)
    stack: list[tuple[Any, Any]] = [(root, None) for root in roots]
    while stack:
        node, edges = stack.pop()
        if edges is not None:
            if any(following in leading for following, _ in edges):
                leading[node] = edges
        elif node is not None and node not in seen:
            seen.add(node)
            stack.append((node, edges := node.next_functions))
            stack.extend((following, None) for following, _ in edges)
    return leading, seen


class SplitBackward:
    def __init__(
        self,
        outputs: list[torch.Tensor],
        gradients: list[torch.Tensor],
        inputs: list[torch.Tensor],
    ) -> None:
        self._outputs, self._gradients, self._inputs = outputs, gradients, inputs
        roots = [get_gradient_edge(each) for each in outputs]
        targets = {get_gradient_edge(each).node for each in inputs}
        leading, nodes = (
            _leading_to(targets, [root.node for root in roots]) if inputs else ({}, set())
        )
        self._flows = [
            (root, gradient)
            for root, gradient in zip(roots, gradients, strict=True)
            if root.node not in leading
        ]
        self._is_input_reached = len(self._flows) < len(roots)
        self._forks: dict[Any, dict[int, GradientEdge]] = {}
        self._arrived: dict[Any, Gradients] = {}
        self.is_possible = _compat.can_split_backward
        for node, edges in leading.items():
            aside = {
                position: GradientEdge(*edge)
                for position, edge in enumerate(edges)
                if edge[0] is not None and edge[0] not in leading
            }
            if aside:
                self._forks[node] = aside
            # A Function written in Python computes all its gradients at once.
            if node.name() in _INDIVISIBLE or (aside and isinstance(node, BackwardCFunction)):
                self.is_possible = False
        if self.is_possible and self._is_input_reached:
            in_second_half = chain(self._forks, nodes - leading.keys())
            self.is_possible = not any(map(_compat.unpacks_through_hooks, in_second_half))

    def input_gradients(self) -> Gradients:
        if not self._is_input_reached:
            return [None] * len(self._inputs)
        hooks = [
            node.register_prehook(functools.partial(self._arrived.__setitem__, node))
            for node in self._forks
        ]
        try:
            return torch.autograd.grad(
                self._outputs, self._inputs, self._gradients, retain_graph=True, allow_unused=True
            )
        finally:
            for hook in hooks:
                hook.remove()

    def _call_forks(self, _: object) -> None:
        while self._arrived:
            node, arrived = self._arrived.popitem()
            if all(each is None for each in arrived):
                continue
            results = node(*arrived)
            for position, edge in self._forks[node].items():
                if (gradient := results[position]) is not None:
                    self._flows.append((edge, gradient))

    def accumulate_weight_gradients(self) -> None:
        edges: list[Any] = [edge for aside in self._forks.values() for edge in aside.values()]
        if edges:
            # A node skips the outputs that the running backward pass does not ask for. So the forks
            # are called inside one that asks only for the weights' side, and computes nothing.
            trigger = torch.zeros((), device="cpu", requires_grad=True)
            trigger.register_hook(self._call_forks)
            torch.autograd.grad([trigger], [trigger, *edges], allow_unused=True)
        if self._flows:
            _compat.backward_from_edges(*zip(*self._flows, strict=True))
