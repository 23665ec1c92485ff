"""The C ABI's gradient sync over a list of parameters."""

from ctypes import byref, c_double, c_size_t, c_void_p
from typing import Any

import torch

from fusecomm import _abi, _binding
from fusecomm._residuals import Residuals
from fusecomm.non_finite import NonFinite, of_last_step
from fusecomm.torch import _extension, _gpu
from fusecomm.torch._memory import HALVES, Place, abi_count, abi_dtype, tensor_at
from fusecomm.torch.communicator import Communicator, await_request


def has_error_feedback(options: dict[str, int]) -> bool:
    return options.get("wire_dtype") == _binding.INT8 and not options.get("no_error_feedback")


class Sync:
    def __init__(
        self, comm: Communicator, named: dict[str, torch.nn.Parameter], **options: int
    ) -> None:
        self.parameters = list(named.values())
        self.device = self.parameters[0].device
        self._names = list(named)
        self._has_feedback = has_error_feedback(options)
        self._names_to_blame = list(named) if options.get("find_non_finite") else None
        self._comm, self._widens = comm, options.get("accumulate_in_float32")
        self._on_gpu = self.device.type != "cpu"
        self._profiled = 0
        self._stream: Any = None  # On which this step has worked last.
        tensors = (_binding.Tensor * len(named))(
            *(
                _binding.Tensor(name.encode(), abi_count(p), abi_dtype(p.dtype))
                for name, p in named.items()
            )
        )
        given = _binding.SyncOptions(**options, **_gpu.location(self.device))
        self._own(_abi.get("sync_create", comm, tensors, len(tensors), byref(given)))

    def _own(self, pointer: c_void_p) -> None:
        self.handle = _abi.Handle("sync", pointer, self._comm)
        self._plan = c_void_p(_abi.api.fusecomm_sync_plan(self.handle))
        self.buckets: int = _abi.api.fusecomm_plan_bucket_count(self._plan)

    @property
    def collectives(self) -> int:
        return int(_abi.api.fusecomm_sync_collectives(self.handle))

    def call(self, name: str, *arguments: Any) -> None:
        if self._on_gpu:
            self._follow_current_stream()
        _abi.call("sync_" + name, self.handle, *arguments)
        if torch.autograd.profiler._is_profiler_enabled and not self._on_gpu:
            self._profile(name)
        if name in ("finish", "cancel", "gather_parameters", "norm"):
            self._stream, self._profiled = None, 0

    def _profile(self, call: str) -> None:
        """Gives torch.profiler the buckets that the call has started."""
        kind = "parameter" if call == "gather_parameters" else "bucket"
        title = "parameters" if kind == "parameter" else "gradients"
        while self._profiled < self.buckets:
            request = _abi.get(f"sync_{kind}_request", self.handle, self._profiled)
            if not request:
                return
            _extension.load().profile_request(
                f"fusecomm:{title}, bucket {self._profiled}", request.value
            )
            _abi.api.fusecomm_request_release(request)
            self._profiled += 1

    def _follow_current_stream(self) -> None:
        current = _gpu.runtime.current_stream(self.device)
        if self._stream is not None and self._stream.cuda_stream == current.cuda_stream:
            return
        if self._stream is not None:
            current.wait_stream(self._stream)
        self._stream = current
        _abi.call("sync_set_stream", self.handle, current.cuda_stream)

    def tune(self) -> None:
        """Collective. All places change."""
        self._own(_abi.get("sync_rebuild", self.handle, _binding.REBUILD_TUNE))

    def _gradient_dtype(self, index: int) -> torch.dtype:
        dtype = self.parameters[index].dtype
        return torch.float32 if self._widens and dtype in HALVES else dtype

    def gradient_place(self, index: int) -> Place:
        parameter = self.parameters[index]
        like = torch.empty_like(parameter, dtype=self._gradient_dtype(index), device="meta")
        return Place(
            _abi.get("sync_view", self.handle, index).value, like, self.device, self.handle
        )

    def parameter_place(self, index: int) -> Place:
        parameter = self.parameters[index]
        like = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
        address = _abi.get("sync_parameter_view", self.handle, index).value
        return Place(address, like, self.device, self.handle)

    def shard(self, index: int) -> tuple[int, torch.Tensor, torch.Tensor]:
        """Where this rank's elements of a parameter start, their values and their gradient."""
        shard = _abi.fill(_binding.Shard(), "sync_shard", self.handle, index)
        parameter = self.parameters[index]
        lanes = 2 if parameter.is_complex() else 1
        if shard.start % lanes or shard.count % lanes:
            raise ValueError("complex parameters can be sharded only with whole_tensors=True")
        count = shard.count // lanes
        return (
            shard.start // lanes,
            tensor_at(shard.parameter, count, parameter.dtype, self.device, self.handle),
            tensor_at(shard.gradient, count, self._gradient_dtype(index), self.device, self.handle),
        )

    def residuals(self) -> Residuals:
        quantised = {
            name: (index, abi_count(self.parameters[index]))
            for index, name in enumerate(self._names)
            if self._has_feedback and self._gradient_dtype(index).to_real() == torch.float32
        }
        return Residuals(
            self._comm,
            self.handle,
            quantised,
            lambda shape: torch.zeros(shape, dtype=torch.float32, device="cpu"),
            torch.Tensor.data_ptr,
        )

    def norm(self) -> float:
        norm = c_double()
        self.call("norm", byref(norm), None)
        return norm.value

    def non_finite(self) -> NonFinite | None:
        return of_last_step(self.handle, self._names_to_blame) if self._names_to_blame else None

    def bucket_of(self, index: int) -> int:
        bucket = c_size_t()
        _abi.call("plan_locate", self._plan, index, byref(bucket), None)
        return bucket.value

    def await_parameters(self, bucket: int) -> None:
        if request := _abi.get("sync_parameter_request", self.handle, bucket):
            await_request(request, self.device)
