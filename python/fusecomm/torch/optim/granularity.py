"""How finely an optimizer's work can be shared out."""

import enum
import warnings
from collections.abc import Callable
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
    NONE = enum.auto()  # A parameter's update may depend on other parameters.


def granularity_of(make: Factory, device: torch.device, whole_tensors: bool | None) -> Granularity:
    """No trial can show that an update never depends on other parameters, so none is made."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        kind = type(make([torch.zeros(2, 2, device=device, requires_grad=True)]))
    if issubclass(kind, optim.LBFGS | optim.SparseAdam):
        return Granularity.NONE
    if whole_tensors or kind in (optim.Adafactor, optim.Muon):
        return Granularity.TENSORS
    if kind in _ELEMENTWISE or whole_tensors is False:
        return Granularity.ELEMENTS
    warnings.warn(
        f"every rank keeps all the state of {kind.__name__}, since it is not known whether that "
        "can be sharded. Set whole_tensors=True if it updates each tensor without regard to the "
        "others, or False if it does so for each element",
        stacklevel=3,
    )
    return Granularity.NONE
