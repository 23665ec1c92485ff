"""A rank's share of the parameters, and gathering them after a step."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

from fusecomm.torch import _compat
from fusecomm.torch.backend.errors import refusal
from fusecomm.torch.backend.tensors import HALVES
from fusecomm.torch.data_parallel.buckets import Buckets
from fusecomm.torch.data_parallel.gradient import merge_precise
from fusecomm.torch.data_parallel.sync import TensorSync

_METADATA = {"grad", "requires_grad", "shape", "dtype", "device", "is_leaf", "grad_fn"}


class _Arriving(torch.nn.Parameter):
    """A parameter that is being gathered. Its first use waits, and makes it a plain one again."""

    await_values: Callable[[], None]

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if getattr(getattr(function, "__self__", None), "__name__", None) not in _METADATA:
            for leaf in _compat.tree_leaves((arguments, keywords)):
                _await(leaf)
        with _compat.without_subclasses():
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
    for parameter in module.parameters(recurse=False):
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


class BucketShard(Shard):
    """Only this rank's share of a parameter, which lies in a bucket of the sync that gathers it."""

    def __init__(self, sync: TensorSync, index: int, whole: bool, master_weights: bool) -> None:
        super().__init__(sync.parameters[index])
        self.view, self.bucket = sync.parameter_view(index), sync.native.bucket_of(index)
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
        """Moves the parameter to its bucket, or copies it if others use its storage. True if so."""
        parameter, is_copy = self.parameter, False
        if not self.view.holds(parameter):
            self.view.detach_aliases()
            self.view.tensor.copy_(parameter.detach())
            is_copy = _compat.alias_count(parameter) > 0
            if not is_copy:
                parameter.data = self.view.tensor
        if self.value.dtype != self.elements.dtype:
            self.value.data.copy_(merge_precise(self.elements, self.value.data))
        return is_copy

    def round_master(self) -> None:
        if self.has_master:
            self.elements.copy_(self.value.data)


class ShardGroup:
    """Parameters that are gathered together."""

    def __init__(
        self, buckets: Buckets, sync: TensorSync, whole: bool, master_weights: bool
    ) -> None:
        self._buckets, self.sync = buckets, sync
        self.shards = [
            BucketShard(sync, index, whole, master_weights) for index in range(len(sync.parameters))
        ]
        self._copies: set[BucketShard] = set()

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
        before = self.sync.native.collectives
        self.sync.gather_parameters()
        if self.sync is not self._buckets.sync:
            self._buckets.other_collectives += self.sync.native.collectives - before
        torch.autograd.graph.increment_version(self.sync.parameters)
        arrived = set()
        for shard in self.shards:
            parameter: Any = shard.parameter
            is_plain = type(parameter) is torch.nn.Parameter and shard not in self._copies
            if overlap and is_plain and _compat.alias_count(parameter) == 1:
                parameter.await_values = functools.partial(self.sync.await_parameters, shard.bucket)
                parameter.__class__ = _Arriving
                continue
            if shard.bucket not in arrived:
                self.sync.await_parameters(shard.bucket)
                arrived.add(shard.bucket)
            if shard in self._copies:
                parameter.data.copy_(shard.view.tensor)

    def await_all(self) -> None:
        for parameter in self.sync.parameters:
            _await(parameter)
