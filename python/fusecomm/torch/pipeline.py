"""Pipeline parallelism on the library's runner."""

import math
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_double
from typing import Any, Literal

import torch

from fusecomm import _abi, _binding
from fusecomm.torch import _clipping, _extension, _gpu
from fusecomm.torch._errors import Error, refusal
from fusecomm.torch._memory import tensor_at
from fusecomm.torch._tied import TiedWeight
from fusecomm.torch.communicator import Communicator, Group
from fusecomm.torch.data_parallel import DataParallel

_SCHEDULES = ("1f1b", "afab")


def relay_loss(stages: Communicator, loss: float, *, evaluation: bool = False) -> float | None:
    """The last rank's loss: for the first rank in training, and for all in evaluation."""
    value = c_double(loss)
    _abi.call("relay_loss", stages, byref(value), int(evaluation), None)
    return value.value if evaluation or stages.rank in (0, stages.size - 1) else None


class Pipeline:
    """Runs a model that is cut into parts; chunk c of rank r is part c x stages + r. Collective.

    Each part but the last returns one tensor, of `activation_shape` (which may depend on the
    micro-batch and the part) and `activation_dtype`. Chunks that are DataParallel average their
    gradients under the rest of the step. For shared weights, all ranks set `tied`, and the first
    and the last give their `tied_parameter`.
    """

    def __init__(
        self,
        chunks: Sequence[torch.nn.Module],
        stages: Group,
        *,
        micro_batches: int,
        activation_shape: Sequence[int] | Callable[[int, int], Sequence[int]],
        loss: Callable[[Any, Any], torch.Tensor],
        activation_dtype: torch.dtype = torch.float32,
        schedule: Literal["1f1b", "afab"] = "1f1b",
        contiguous: int = 0,
        overlap: bool = True,
        batch: bool = False,
        tied: bool = False,
        tied_parameter: torch.nn.Parameter | None = None,
    ) -> None:
        self._chunks = list(chunks)
        self._replicated = [chunk for chunk in chunks if isinstance(chunk, DataParallel)]
        if not chunks or len(self._replicated) not in (0, len(chunks)):
            raise ValueError("give at least one chunk, and wrap either all or none in DataParallel")
        if any(chunk._reducer.survival for chunk in self._replicated):
            raise ValueError("a Pipeline cannot go on without a stage, so leave survive=True out")
        if schedule not in _SCHEDULES or micro_batches < 1:
            raise ValueError(
                f"the schedule must be one of {_SCHEDULES}, with at least one micro-batch"
            )
        if tied_parameter is not None and not tied:
            raise ValueError("tied_parameter needs tied=True, on all ranks")
        self._device = next(
            (p.device for chunk in chunks for p in chunk.parameters()), torch.device("cpu")
        )
        self._comm = comm = Communicator.of(stages, self._device)
        self._is_first, self._is_last = comm.rank == 0, comm.rank == comm.size - 1
        for rank, theirs in enumerate(comm.all_gather((activation_dtype, tied))):
            for name, own, other in zip(
                ("activation_dtype", "tied"), (activation_dtype, tied), theirs, strict=True
            ):
                if own != other:
                    raise Error(
                        f"{name} is {own} on stage {comm.rank}, but {other} on stage {rank}",
                        "mismatch",
                    )
        self._tied = None
        if tied and self._is_first != self._is_last:
            if tied_parameter is None:
                raise ValueError(
                    "with tied=True, the first and the last rank must give tied_parameter"
                )
            self._tied = TiedWeight(comm, tied_parameter)
        self._parts = comm.size * len(chunks)
        self._micro_batches, self._loss, self._dtype = micro_batches, loss, activation_dtype
        self._shape = (
            activation_shape if callable(activation_shape) else lambda *_: activation_shape
        )
        options = _binding.PipelineOptions(
            schedule=_SCHEDULES.index(schedule),
            micro_batches=micro_batches,
            chunks=len(chunks),
            contiguous=contiguous,
            no_overlap=not overlap,
            batch=batch,
            **_gpu.location(self._device),
        )
        self._stream: Any = _gpu.runtime.current_stream(self._device) if options.memory else None
        self._handle = _abi.Handle(
            "pipeline", _abi.get("pipeline_create", comm, byref(options)), comm
        )
        for chunk in self._replicated:
            chunk._pipeline = weakref.ref(self)

    def train(
        self,
        inputs: Sequence[Any] = (),
        targets: Sequence[Any] = (),
        *,
        scaler: "torch.amp.GradScaler | None" = None,
    ) -> float | None:
        """Sets the gradients to those of the mean loss, which the first and the last rank get.

        The first rank gives an input for each micro-batch, and the last one a target. With a
        `scaler` on every rank, the loss is scaled, and all stages see an overflow in any.
        """
        for chunk in self._chunks:
            chunk.zero_grad()
        for chunk in self._replicated:
            chunk._reducer.prepare()
            self._hold_back_tied(chunk)
        try:
            loss = self._run(inputs, targets, _Passes(self, inputs, targets, True, scaler))
            if self._tied is not None:
                self._tied.sum_gradients()
            for chunk in self._replicated:
                chunk._reducer.end()
        finally:
            for chunk in self._replicated:
                chunk._reducer.abandon()
        if scaler is not None and scaler.is_enabled():
            self._share_overflow(scaler)
        return loss if self._is_first or self._is_last else None

    @torch.no_grad()
    def evaluate(self, inputs: Sequence[Any] = (), targets: Sequence[Any] = ()) -> float:
        """The mean loss, on every rank."""
        return self._run(inputs, targets, _Passes(self, inputs, targets, False, None))

    def clip_grad_norm_(self, max_norm: float) -> float:
        """Collective. Clips by the 2-norm of the whole model's gradients, and returns that norm."""
        return _clipping.clip(
            self._chunks,
            max_norm,
            sum_over_stages=lambda squares: self._comm._total(squares, "clip_grad_norm_()"),
            counted_elsewhere=self._tied.parameter if self._tied and self._is_last else None,
        )

    def _hold_back_tied(self, chunk: DataParallel) -> None:
        buckets = chunk._reducer.buckets
        if self._tied is not None and self._tied.parameter in buckets.gradients:
            if buckets.scattering:
                raise ValueError("a weight that is tied across stages excludes reduce_scatter=True")
            buckets.gradients[self._tied.parameter].comes_last = True

    def _share_overflow(self, scaler: "torch.amp.GradScaler") -> None:
        scaler.scale(torch.zeros((), device=self._device))  # It starts with its first use.
        parameters = (parameter for chunk in self._chunks for parameter in chunk.parameters())
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        own = not torch.nn.utils.get_total_norm(gradients, math.inf).isfinite()
        for gradient in gradients if self._comm._maximum([own], "overflow")[0] else ():
            gradient.fill_(math.inf)

    def _check_shapes(self) -> None:
        """The runner compares only bytes. Here what is sent and what is received cancel out."""
        balance = 0
        for part in range(self._comm.rank, self._parts, self._comm.size):
            for sender, sign in ((part, 1), (part - 1, -1)):
                for micro_batch in range(
                    self._micro_batches if 0 <= sender < self._parts - 1 else 0
                ):
                    shape = [int(length) for length in self._shape(micro_batch, sender)]
                    balance += sign * zlib.crc32(repr((micro_batch, sender, shape)).encode())
        if self._comm._total(balance, "the activations' shapes") != 0:
            raise refusal("the stages disagree on activation_shape; give all the same")

    def _run(self, inputs: Sequence[Any], targets: Sequence[Any], passes: "_Passes") -> float:
        for name, needed, given in (
            ("inputs", self._is_first, inputs),
            ("targets", self._is_last, targets),
        ):
            if needed and len(given) != self._micro_batches:
                raise ValueError(
                    f"there are {len(given)} {name} for {self._micro_batches} micro-batches"
                )
        for chunk in self._replicated:
            chunk._in_pipeline = True
        try:
            with self._on_own_stream():
                status, loss = _extension.load().run_pipeline(
                    self._handle._as_parameter_.value,
                    passes.training,
                    lambda *where: math.prod(self._shape(*where)) * self._dtype.itemsize,
                    lambda turn: passes.forward(_binding.Turn.from_address(turn)),
                    lambda turn: passes.backward(_binding.Turn.from_address(turn)),
                )
            _abi.check(status)
            self._check_shapes()
        finally:
            for chunk in self._replicated:
                chunk._in_pipeline = False
        return float(loss)

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        """The runner's transfers follow the stream that was current when it was made."""
        current = None if self._stream is None else _gpu.runtime.current_stream(self._device)
        if current is None or current.cuda_stream == self._stream.cuda_stream:
            yield
            return
        self._stream.wait_stream(current)
        with _gpu.runtime.stream(self._stream):
            yield
        current.wait_stream(self._stream)


class _Passes:
    """The computation of one run."""

    def __init__(
        self,
        pipeline: Pipeline,
        inputs: Sequence[Any],
        targets: Sequence[Any],
        training: bool,
        scaler: "torch.amp.GradScaler | None",
    ) -> None:
        self._pipeline, self._inputs, self._targets = pipeline, inputs, targets
        self.training, self._scaler = training, scaler
        self._held: dict[tuple[int, int], tuple[Any, torch.Tensor]] = {}
        self._backward_passes: Counter[int] = Counter()

    def _buffer(self, address: int, micro_batch: int, part: int) -> torch.Tensor:
        pipeline = self._pipeline
        shape = pipeline._shape(micro_batch, part)
        flat = tensor_at(
            address, math.prod(shape), pipeline._dtype, pipeline._device, pipeline._handle
        )
        return flat.view(tuple(shape))

    def forward(self, turn: _binding.Turn) -> None:
        pipeline, micro_batch, part = self._pipeline, turn.micro_batch, turn.part
        if part == 0:
            given = self._inputs[micro_batch]
        else:
            given = self._buffer(turn.input, micro_batch, part - 1)
            given.requires_grad_(
                self.training and (given.is_floating_point() or given.is_complex())
            )
        # A copy, since the runner reuses its buffer, and the model may keep or change its input.
        output = pipeline._chunks[turn.chunk](given if part == 0 else given.clone())
        if part == pipeline._parts - 1:
            output = pipeline._loss(output, self._targets[micro_batch])
            turn.loss = output.item()
            output = output / pipeline._micro_batches
            output = output if self._scaler is None else self._scaler.scale(output)
        else:
            buffer = self._buffer(turn.output, micro_batch, part)
            if (output.shape, output.dtype) != (buffer.shape, buffer.dtype):
                raise ValueError(
                    f"part {part} returns {tuple(output.shape)} of {output.dtype}, "
                    f"not {tuple(buffer.shape)} of {buffer.dtype}"
                )
            buffer.copy_(output.detach())
        if self.training:
            self._held[micro_batch, part] = given, output

    def backward(self, turn: _binding.Turn) -> None:
        pipeline, micro_batch, part = self._pipeline, turn.micro_batch, turn.part
        given, output = self._held.pop((micro_batch, part))
        self._backward_passes[part] += 1
        if pipeline._replicated and self._backward_passes[part] == pipeline._micro_batches:
            pipeline._replicated[turn.chunk]._reducer.begin()
        if output.requires_grad:
            # A copy, since autograd may keep it as a gradient, and the runner reuses it.
            is_loss = part == pipeline._parts - 1
            output.backward(
                None if is_loss else self._buffer(turn.input, micro_batch, part).clone()
            )
        if part > 0:
            buffer = self._buffer(turn.output, micro_batch, part - 1)
            buffer.zero_() if given.grad is None else buffer.copy_(given.grad)
