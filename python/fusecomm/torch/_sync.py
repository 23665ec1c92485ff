"""The C ABI's gradient sync over a list of parameters."""

import ctypes
from ctypes import byref, c_double, c_size_t, c_void_p
from typing import Any

import torch

from fusecomm import _abi, _binding
from fusecomm.torch._memory import abi_count, abi_dtype, location, tensor_at
from fusecomm.torch.communicator import Communicator


class Sync:
    def __init__(
        self, comm: Communicator, named: dict[str, torch.nn.Parameter], **options: int
    ) -> None:
        self.parameters = list(named.values())
        self.device = self.parameters[0].device
        self._location = location(self.device)
        tensors = (_binding.Tensor * len(named))(
            *(
                _binding.Tensor(name.encode(), abi_count(p), abi_dtype(p.dtype))
                for name, p in named.items()
            )
        )
        given = _binding.SyncOptions(**options, **self._location)
        self.handle = _abi.Handle(
            "sync",
            _abi.get("sync_create", comm, tensors, len(tensors), byref(given)),
            comm,
        )
        self._plan = c_void_p(_abi.api.fusecomm_sync_plan(self.handle))
        self.buckets: int = _abi.api.fusecomm_plan_bucket_count(self._plan)

    def call(self, name: str, *arguments: Any) -> None:
        _abi.call("sync_" + name, self.handle, *arguments)

    def _tensor(self, address: int | None, count: int, index: int) -> torch.Tensor:
        return tensor_at(address, count, self.parameters[index].dtype, self.device, self.handle)

    def view(self, kind: str, index: int) -> torch.Tensor:
        """A gradient's "view" or the "parameter_view", with the parameter's shape and strides."""
        like = torch.empty_like(self.parameters[index], device="meta")
        address = _abi.get("sync_" + kind, self.handle, index).value
        # Detached, because PyTorch's own zero_grad refuses gradients that are views.
        return (
            self._tensor(address, like.numel(), index)
            .as_strided(like.shape, like.stride())
            .detach()
        )

    def shard(self, index: int) -> tuple[int, torch.Tensor, torch.Tensor]:
        """Where this rank's elements of a parameter start, their values and their gradient."""
        shard = _abi.fill(_binding.Shard(), "sync_shard", self.handle, index)
        lanes = 2 if self.parameters[index].is_complex() else 1
        if shard.start % lanes or shard.count % lanes:
            raise ValueError("complex parameters can be sharded only with whole_tensors=True")
        count = shard.count // lanes
        return (
            shard.start // lanes,
            self._tensor(shard.parameter, count, index),
            self._tensor(shard.gradient, count, index),
        )

    def mark_ready(self, index: int) -> None:
        if self._location and location(self.device) != self._location:
            raise RuntimeError(
                "run the model on the CUDA stream that was current when it was wrapped"
            )
        self.call("mark_ready", index)

    def add(self, index: int, gradient: torch.Tensor) -> None:
        self.call("add", index, c_void_p(gradient.data_ptr()))

    def finish(self) -> None:
        self.call("flush")
        if not self._location:
            _abi.wait(_abi.get("sync_bucket_request", self.handle, self.buckets - 1))
        self.call("finish")

    def unused(self) -> bytes:
        """Collective. A byte for each parameter: 1 if no rank had a gradient for it."""
        flags = ctypes.create_string_buffer(len(self.parameters))
        self.call("unused", flags)
        return flags.raw

    def norm(self) -> float:
        norm = c_double()
        self.call("norm", byref(norm), None)
        return norm.value

    def bucket_of(self, index: int) -> int:
        bucket = c_size_t()
        _abi.call("plan_locate", self._plan, index, byref(bucket), None)
        return bucket.value

    def await_parameters(self, bucket: int) -> None:
        request = _abi.get("sync_parameter_request", self.handle, bucket)
        if request and self._location:
            status = _abi.api.fusecomm_stream_wait(
                request, c_void_p(location(self.device)["stream"])
            )
            _abi.api.fusecomm_request_release(request)
            _abi.check(status)
        elif request:
            _abi.wait(request)
