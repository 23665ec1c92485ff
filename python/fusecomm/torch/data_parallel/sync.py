"""The C ABI's gradient sync over a list of parameters."""

from typing import Any, TypedDict

import torch

from fusecomm import _C
from fusecomm.error_feedback import Residuals
from fusecomm.non_finite import NonFinite, of_last_step
from fusecomm.torch import _compat
from fusecomm.torch.backend import extension, gpu
from fusecomm.torch.backend.communicator import TensorCommunicator, await_request
from fusecomm.torch.backend.tensors import HALVES, abi_count, abi_dtype, tensor_at
from fusecomm.torch.data_parallel.bucket_view import BucketView


class SyncOptions(TypedDict, total=False):
    """Those of sync.h."""

    bucket_bytes: int
    first_bucket_bytes: int
    wire_dtype: _C.DType
    no_error_feedback: bool
    accumulate_in_float32: bool
    find_non_finite: bool
    sharding: int
    whole_tensors: bool
    parameters_only: bool


def has_error_feedback(options: SyncOptions) -> bool:
    return options.get("wire_dtype") == _C.DType.INT8 and not options.get("no_error_feedback")


class TensorSync:
    def __init__(
        self, comm: TensorCommunicator, named: dict[str, torch.nn.Parameter], options: SyncOptions
    ) -> None:
        """Collective."""
        self.parameters, self._names = list(named.values()), list(named)
        self.device, self._comm, self._options = self.parameters[0].device, comm, options
        self.is_sharded = "sharding" in options
        self._on_gpu = self.device.type != "cpu"
        tensors = [(name, abi_count(p), abi_dtype(p.dtype)) for name, p in named.items()]
        stream = gpu.stream_of(self.device)
        self.native = _C.Sync(
            comm.native, tensors, **options, sum_micro_batches=True, stream=stream
        )
        self._end_step()

    def _end_step(self) -> None:
        self._stream: Any = None  # On which this step has worked last.
        self._profiled, self.has_marks = 0, False

    def _on_current_stream(self) -> _C.Sync:
        if not self._on_gpu:
            return self.native
        current = gpu.runtime.current_stream(self.device)
        if self._stream is None or self._stream.cuda_stream != current.cuda_stream:
            if self._stream is not None:
                current.wait_stream(self._stream)
            self._stream = current
            self.native.set_stream(current.cuda_stream)
        return self.native

    def _profile(self, of_parameters: bool = False) -> None:
        """Gives torch.profiler the buckets that have started since the last call."""
        if self._on_gpu or not _compat.may_be_profiling():
            return
        request_of = self.native.parameter_request if of_parameters else self.native.bucket_request
        title = "fusecomm:parameters" if of_parameters else "fusecomm:gradients"
        while self._profiled < self.native.buckets and (request := request_of(self._profiled)):
            extension.load().profile_request(f"{title}, bucket {self._profiled}", request.lend())
            self._profiled += 1

    # ---- A step. ----

    def mark_ready(self, index: int) -> None:
        self._on_current_stream().mark_ready(index)
        self.has_marks = True
        self._profile()

    def add(self, index: int, gradient: torch.Tensor) -> None:
        self._on_current_stream().add(index, gradient.data_ptr())
        self.has_marks = True
        self._profile()

    def flush(self) -> None:
        self._on_current_stream().flush()
        self.has_marks = True
        self._profile()

    def finish(self) -> None:
        self._on_current_stream().finish()
        self._end_step()

    def reset(self) -> None:
        """After a step that has failed before any bucket started, or that a pipeline has run."""
        self.native.cancel()
        self.native.set_micro_batches(1)
        self._end_step()

    def abort_unfinished_step(self) -> None:
        """Destroying it would wait for buckets that the other ranks may never start."""
        if self.has_marks:
            self._comm.native.abort("a model was dropped in the middle of a step")

    def gather_parameters(self) -> None:
        self._on_current_stream().gather_parameters()
        self._profile(of_parameters=True)
        self._end_step()

    def await_parameters(self, bucket: int) -> None:
        await_request(self.native.parameter_request(bucket), self.device)

    def norm(self) -> float:
        norm = self._on_current_stream().norm()
        self._end_step()
        return norm

    def non_finite(self) -> NonFinite | None:
        is_asked = self._options.get("find_non_finite")
        return of_last_step(self.native, self._names) if is_asked else None

    # ---- Collective, and all views change. ----

    def rebuild(self, tune: bool) -> None:
        self.native = self.native.rebuild(tune)

    def move(self, comm: TensorCommunicator) -> None:
        self.native, self._comm = self.native.move(comm.native), comm
        self._end_step()

    # ---- Its memory. ----

    def _gradient_dtype(self, index: int) -> torch.dtype:
        dtype = self.parameters[index].dtype
        widens = self._options.get("accumulate_in_float32") and dtype in HALVES
        return torch.float32 if widens else dtype

    def gradient_view(self, index: int) -> BucketView:
        dtype = self._gradient_dtype(index)
        like = torch.empty_like(self.parameters[index], dtype=dtype, device="meta")
        return BucketView(self.native.view(index), like, self.device, self.native, True)

    def parameter_view(self, index: int) -> BucketView:
        parameter = self.parameters[index]
        like = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
        return BucketView(self.native.parameter_view(index), like, self.device, self.native, False)

    def shard(self, index: int) -> tuple[int, torch.Tensor, torch.Tensor]:
        """Where this rank's elements of a parameter start, their values and their gradient."""
        start, count, values, gradient = self.native.shard(index)
        parameter = self.parameters[index]
        lanes = 2 if parameter.is_complex() else 1
        if start % lanes or count % lanes:
            raise ValueError("complex parameters can be sharded only with whole_tensors=True")
        count //= lanes
        return (
            start // lanes,
            tensor_at(values, count, parameter.dtype, self.device, self.native),
            tensor_at(gradient, count, self._gradient_dtype(index), self.device, self.native),
        )

    def residuals(self) -> Residuals:
        quantised = {
            name: (index, abi_count(self.parameters[index]))
            for index, name in enumerate(self._names)
            if has_error_feedback(self._options)
            and self._gradient_dtype(index).to_real() == torch.float32
        }
        return Residuals(
            self._comm.native,
            self.native,
            quantised,
            lambda shape: torch.zeros(shape, dtype=torch.float32, device="cpu"),
            torch.Tensor.data_ptr,
        )
