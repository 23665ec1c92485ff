"""How finely an optimizer's work can be shared out."""

import enum
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import optim

Factory = Callable[[list[Any]], optim.Optimizer]

_ELEMENTWISE = (
    optim.ASGD,
    optim.Adadelta,
    optim.Adagrad,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
    optim.SGD,
)


class Granularity(enum.Enum):
    ELEMENTS = enum.auto()
    TENSORS = enum.auto()
    NONE = enum.auto()  # A parameter's update depends on other parameters.


def _trial(make: Factory, device: torch.device, numbers: Sequence[int]) -> torch.Tensor:
    """The first matrix after steps beside the others, whose gradients would set off clipping."""
    ramp = torch.arange(12.0, device=device).view(3, 4)
    matrices = [(ramp + number).sin().requires_grad_() for number in numbers]
    optimizer = make(matrices)
    optimizer.checks_own_steps = True  # type: ignore[attr-defined]
    for step in range(12):
        for number, matrix in zip(numbers, matrices, strict=True):
            matrix.grad = (ramp * (number + 1) + step).cos() * (1 + 1000 * number * step)
        optimizer.step()
    return matrices[0].detach()


def granularity_of(make: Factory, device: torch.device, whole_tensors: bool | None) -> Granularity:
    """Classes from elsewhere are taken at the caller's word, or else tried out."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        kind = type(make([torch.zeros(2, 2, device=device, requires_grad=True)]))
        if issubclass(kind, optim.LBFGS | optim.SparseAdam):
            return Granularity.NONE
        if whole_tensors or kind.__name__ in ("Adafactor", "Muon"):
            return Granularity.TENSORS
        if kind in _ELEMENTWISE or whole_tensors is False:
            return Granularity.ELEMENTS
        try:
            if torch.equal(_trial(make, device, [0]), _trial(make, device, [0, 1])):
                return Granularity.TENSORS
            reason = "its update of one parameter depends on others, or on chance"
        except Exception as error:
            reason = f"a trial of it failed ({error})"
    warnings.warn(
        f"every rank keeps all the state of {kind.__name__}, since {reason}; "
        "set whole_tensors=True to shard it all the same",
        stacklevel=3,
    )
    return Granularity.NONE
