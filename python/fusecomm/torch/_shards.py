"""A rank's share of the parameters, and gathering them after a step."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from fusecomm.torch._errors import refusal
from fusecomm.torch._gradient import merge_precise
from fusecomm.torch._memory import HALVES, alias_count
from fusecomm.torch._sync import Sync
from fusecomm.torch.data_parallel import DataParallel

_METADATA = {"grad", "requires_grad", "shape", "dtype", "device", "is_leaf", "grad_fn"}


class _Arriving(torch.nn.Parameter):
    """A parameter that is being gathered. Its first use waits, and makes it a plain one again."""

    await_values: Callable[[], None]

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if getattr(getattr(function, "__self__", None), "__name__", None) not in _METADATA:
            for leaf in tree_leaves((arguments, keywords)):
                _await(leaf)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*arguments, **keywords or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(_await(self), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _await(self).__reduce_ex__(protocol)


def _await(parameter: Any) -> Any:
    if type(parameter) is _Arriving:
        parameter.await_values()
        del parameter.await_values
        parameter.__class__ = torch.nn.Parameter  # type: ignore[assignment]
    return parameter


def await_own_parameters(module: torch.nn.Module, _: object) -> None:
    """A forward hook, for modules that hand their parameters to an extension."""
    for parameter in module._parameters.values():
        _await(parameter)


class Shard:
    """This rank's elements of a parameter, in `value`, for the inner optimizer. Here, all."""

    start = 0
    is_slice = False
    is_owned = True
    has_master = False

    def __init__(self, parameter: torch.Tensor) -> None:
        self.parameter = self.value = parameter
        self.form = parameter.dtype, parameter.device, parameter.shape

    def is_converted(self) -> bool:
        return self.form != (self.parameter.dtype, self.parameter.device, self.parameter.shape)


class SharedOut(Shard):
    def __init__(self, sync: Sync, index: int, whole: bool, master_weights: bool) -> None:
        super().__init__(sync.parameters[index])
        self.place, self.bucket = sync.parameter_place(index), sync.bucket_of(index)
        self.start, elements, self.scattered_gradient = sync.shard(index)
        self.is_owned = elements.numel() > 0
        self.is_slice = not whole and self.parameter.dim() > 0
        self.elements = (
            elements if self.is_slice or not self.is_owned else elements.view(self.parameter.shape)
        )
        self.has_master = master_weights and self.parameter.dtype in HALVES
        self.value = self.elements.detach()
        self.take_in()
        if self.has_master:
            self.value = self.elements.float()
        self.value.requires_grad_()

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.reshape(-1)[self.start : self.start + self.value.numel()].view(
            self.value.shape
        )

    def take_in(self) -> bool:
        """Moves the parameter to its place, or copies it if others use its storage. True if so."""
        parameter, is_copy = self.parameter, False
        if not self.place.holds(parameter):
            self.place.vacate()
            self.place.tensor.copy_(parameter.detach())
            is_copy = alias_count(parameter) > 0
            if not is_copy:
                parameter.data = self.place.tensor
        if self.value.dtype != self.elements.dtype:
            self.value.data.copy_(merge_precise(self.elements, self.value.data))
        return is_copy

    def round_master(self) -> None:
        if self.has_master:
            self.elements.copy_(self.value.data)


class Layout:
    """Parameters that are gathered together."""

    def __init__(self, model: DataParallel, sync: Sync, whole: bool, master_weights: bool) -> None:
        self.model, self.sync = model, sync
        self.shards = [
            SharedOut(sync, index, whole, master_weights) for index in range(len(sync.parameters))
        ]
        self._copies: set[SharedOut] = set()

    def take_in(self) -> None:
        self._copies = {shard for shard in self.shards if shard.take_in()}
        addresses = [
            shard.parameter.data_ptr() for shard in self._copies if shard.parameter.numel()
        ]
        if len(set(addresses)) < len(addresses):
            raise refusal(
                "two parameters share their memory; tie them by assigning the Parameter itself, "
                "not its .data"
            )

    def gather(self, overlap: bool) -> None:
        """Collective. With `overlap` it waits only for parameters whose use it could not notice."""
        self.sync.call("gather_parameters")
        torch.autograd.graph.increment_version(self.sync.parameters)
        arrived = set()
        for shard in self.shards:
            parameter: Any = shard.parameter
            is_plain = type(parameter) is torch.nn.Parameter and shard not in self._copies
            if overlap and is_plain and alias_count(parameter) == 1:
                parameter.await_values = functools.partial(self.sync.await_parameters, shard.bucket)
                parameter.__class__ = _Arriving
                continue
            if shard.bucket not in arrived:
                self.sync.await_parameters(shard.bucket)
                arrived.add(shard.bucket)
            if shard in self._copies:
                parameter.data.copy_(shard.place.tensor)

    def await_all(self) -> None:
        for parameter in self.sync.parameters:
            _await(parameter)
