"""Pipeline parallelism on the library's runner."""

import ctypes
import math
from collections.abc import Callable, Sequence
from ctypes import byref, c_double, c_void_p
from typing import Any, Literal

import torch

from fusecomm import _abi, _binding
from fusecomm.torch._memory import abi_count, abi_dtype, location, tensor_at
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
        if schedule not in _SCHEDULES or micro_batches < 1:
            raise ValueError(
                f"the schedule must be one of {_SCHEDULES}, with at least one micro-batch"
            )
        self._device = next(
            (p.device for chunk in chunks for p in chunk.parameters()), torch.device("cpu")
        )
        comm = Communicator.of(stages, self._device)
        self._is_first, self._is_last = comm.rank == 0, comm.rank == comm.size - 1
        if tied and self._is_first != self._is_last and tied_parameter is None:
            raise ValueError("with tied=True, the first and the last rank must give tied_parameter")
        self._tied = tied_parameter if self._is_first != self._is_last else None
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
            tied=tied,
            no_overlap=not overlap,
            batch=batch,
            **location(self._device),
        )
        self._handle = _abi.Handle(
            "pipeline", _abi.get("pipeline_create", comm, byref(options)), comm
        )

    def train(self, inputs: Sequence[Any] = (), targets: Sequence[Any] = ()) -> float | None:
        """Sets the gradients to those of the mean loss, which the first and the last rank get.

        The first rank gives an input for each micro-batch, and the last one a target.
        """
        for chunk in self._chunks:
            chunk.zero_grad()
        for chunk in self._replicated:
            chunk._in_pipeline = True
        try:
            loss = self._run("pipeline_train", inputs, targets)
        finally:
            for chunk in self._replicated:
                chunk._in_pipeline = False
        for chunk in self._replicated:
            chunk._sync.call("set_micro_batches", 1)
            chunk._publish()
        return loss if self._is_first or self._is_last else None

    @torch.no_grad()
    def evaluate(self, inputs: Sequence[Any] = (), targets: Sequence[Any] = ()) -> float:
        """The mean loss, on every rank."""
        return self._run("pipeline_evaluate", inputs, targets)

    def _tied_gradient(self) -> dict[str, int]:
        if self._tied is None or not torch.is_grad_enabled():
            return {}
        self._tied.grad = torch.zeros_like(self._tied)
        for chunk in self._replicated:
            for index, parameter in enumerate(chunk._sync.parameters):
                if parameter is self._tied and chunk._sharded:
                    raise ValueError("weights that are tied across stages cannot be sharded")
                if parameter is self._tied:
                    chunk._move_to_bucket(index)
        return {
            "tied_gradient": self._tied.grad.data_ptr(),
            "tied_count": abi_count(self._tied),
            "tied_dtype": abi_dtype(self._tied.dtype),
        }

    def _buffer(self, address: int, micro_batch: int, part: int) -> torch.Tensor:
        shape = self._shape(micro_batch, part)
        return tensor_at(address, math.prod(shape), self._dtype, self._device, self._handle).view(
            *shape
        )

    def _run(self, function: str, inputs: Sequence[Any], targets: Sequence[Any]) -> float:
        for name, needed, given in (
            ("inputs", self._is_first, inputs),
            ("targets", self._is_last, targets),
        ):
            if needed and len(given) != self._micro_batches:
                raise ValueError(
                    f"there are {len(given)} {name} for {self._micro_batches} micro-batches"
                )
        held: dict[tuple[int, int], tuple[Any, torch.Tensor]] = {}
        failures: list[BaseException] = []
        training = function == "pipeline_train"

        def forward(turn: _binding.Turn) -> int:
            micro_batch, part = turn.micro_batch, turn.part
            given = (
                inputs[micro_batch]
                if part == 0
                else self._buffer(turn.input, micro_batch, part - 1).requires_grad_(training)
            )
            output = self._chunks[turn.chunk](given)
            if part == self._parts - 1:
                output = self._loss(output, targets[micro_batch])
                turn.loss = output.item()
                # DataParallel chunks divide by the micro-batches themselves.
                output = output if self._replicated else output / self._micro_batches
            else:
                buffer = self._buffer(turn.output, micro_batch, part)
                if (output.shape, output.dtype) != (buffer.shape, buffer.dtype):
                    raise ValueError(
                        f"part {part} returns {tuple(output.shape)} of {output.dtype}, "
                        f"not {tuple(buffer.shape)} of {buffer.dtype}"
                    )
                buffer.copy_(output.detach())
            if training:
                held[micro_batch, part] = given, output
            return 0

        def backward(turn: _binding.Turn) -> int:
            micro_batch, part = turn.micro_batch, turn.part
            given, output = held.pop((micro_batch, part))
            # A copy, since autograd may keep it as a gradient, and the runner reuses it.
            gradient = (
                None
                if part == self._parts - 1
                else self._buffer(turn.input, micro_batch, part).clone()
            )
            if output.requires_grad:
                output.backward(gradient)
            if part > 0:
                buffer = self._buffer(turn.output, micro_batch, part - 1)
                buffer.zero_() if given.grad is None else buffer.copy_(given.grad)
            return 0

        def guarded(body: Callable[..., int]) -> Callable[..., int]:
            def callback(_: int, *arguments: Any) -> int:
                try:
                    return 1 if failures else body(*arguments)
                except BaseException as failure:
                    failures.append(failure)
                    return 1

            return callback

        syncs = (c_void_p * len(self._chunks))(
            *(chunk._sync.handle._as_parameter_ for chunk in self._replicated)
        )
        work = _binding.PipelineWork(
            output_bytes=_binding.PipelineWorkOutputBytes(
                guarded(lambda *where: math.prod(self._shape(*where)) * self._dtype.itemsize)
            ),
            forward=_binding.PipelineWorkForward(
                guarded(lambda turn: forward(_binding.Turn.from_address(turn)))
            ),
            backward=_binding.PipelineWorkBackward(
                guarded(lambda turn: backward(_binding.Turn.from_address(turn)))
            ),
            syncs=ctypes.addressof(syncs),
            **self._tied_gradient(),
        )
        loss = c_double()
        try:
            _abi.call(function, self._handle, byref(work), byref(loss))
        except _abi.Error:
            if failures:
                raise failures[0] from None
            raise
        return loss.value
