"""The forward and backward steps of one run of a pipeline."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fusecomm import _C
from fusecomm.torch.backend.communicator import TensorCommunicator
from fusecomm.torch.backend.errors import Error
from fusecomm.torch.data_parallel import DataParallel
from fusecomm.torch.pipeline.messages import Codec, call_with, show
from fusecomm.torch.pipeline.split_backward import Gradients, SplitBackward


@dataclass(frozen=True)
class Model:
    chunks: Sequence[torch.nn.Module]
    loss: Callable[[Any, Any], torch.Tensor]
    stage_of_part: Sequence[int]
    splits_backward: bool
    # If it is given, exactly one such tensor must pass.
    activation_shape: Callable[[int, int], Sequence[int]] | None
    activation_dtype: torch.dtype

    def name(self, part: int) -> str:
        return f"part {part} on stage {self.stage_of_part[part]}"


@dataclass(frozen=True)
class MicroBatches:
    """Each list has an item for each micro-batch, or is empty."""

    count: int
    inputs: Sequence[Any]
    targets: Sequence[Any]
    keywords: Sequence[Mapping[str, Any]]
    weights: Sequence[float]
    total_weight: float  # What the weighted sum of the losses is divided by.

    def among(self, replicas: TensorCommunicator) -> "MicroBatches":
        """Collective. So that the average of the replicas' gradients weighs all tokens alike."""
        total = replicas.total(self.total_weight, "tokens" if self.weights else "micro-batches")
        return replace(self, total_weight=total / replicas.size) if self.weights else self


@dataclass
class _Held:
    """From a forward step until its backward pass has ended."""

    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor] = field(default_factory=list)
    rest: SplitBackward | None = None


class Passes:
    def __init__(
        self,
        model: Model,
        batch: MicroBatches,
        codec: Codec,
        *,
        training: bool,
        scaler: "torch.amp.GradScaler | None" = None,
        keeps_outputs: bool = False,
    ) -> None:
        self._model, self._batch, self._codec = model, batch, codec
        self.training, self._scaler, self._keeps_outputs = training, scaler, keeps_outputs
        self.outputs: list[Any] = []
        self._last_part = len(model.stage_of_part) - 1
        self._held: dict[tuple[int, int], _Held] = {}

    # ---- Forward. ----

    def _unlike_activation(self, value: Any, micro_batch: int, sender: int) -> str | None:
        """What was expected instead of `value`, if anything."""
        model = self._model
        if model.activation_shape is None:
            return None
        shape = tuple(model.activation_shape(micro_batch, sender))
        if torch.is_tensor(value) and (value.shape, value.dtype) == (shape, model.activation_dtype):
            return None
        return f"{shape} of {model.activation_dtype}, by activation_shape and activation_dtype"

    def _run_chunk(self, turn: _C.Turn, value: Any) -> Any:
        model, batch, part = self._model, self._batch, turn.part
        chunk = model.chunks[turn.chunk]
        keywords = batch.keywords[turn.micro_batch] if len(batch.keywords) else {}
        if part > 0 and (expected := self._unlike_activation(value, turn.micro_batch, part - 1)):
            raise Error(
                f"{model.name(part - 1)} sends {show(value)}, but {model.name(part)} expects "
                + expected,
                "mismatch",
            )
        try:
            return call_with(chunk, value, keywords)
        except (TypeError, ValueError, IndexError, AssertionError, RuntimeError) as error:
            if part == 0 or isinstance(error, torch.OutOfMemoryError):
                raise
            raise Error(
                f"{model.name(part)} failed on {show(value)} from {model.name(part - 1)}: "
                f"{type(error).__name__}: {error}",
                "mismatch",
            ) from error

    def _take_loss(self, turn: _C.Turn, output: Any) -> list[torch.Tensor]:
        batch = self._batch
        if self._keeps_outputs:
            self.outputs.append(output)
        weight = batch.weights[turn.micro_batch] if len(batch.weights) else 1
        if not len(batch.targets) or weight == 0:  # A mean of no tokens is NaN.
            turn.set_loss(0, weight)
            return []
        loss = self._model.loss(output, batch.targets[turn.micro_batch])
        turn.set_loss(loss.item(), weight)
        loss = loss / (batch.total_weight / weight)
        return [loss if self._scaler is None else self._scaler.scale(loss)]

    def forward(self, turn: _C.Turn) -> None:
        model, micro_batch, part = self._model, turn.micro_batch, turn.part
        value, leaves = self._codec.receive(turn) if part else (self._batch.inputs[micro_batch], [])
        output = self._run_chunk(turn, value)
        self._codec.check_unchanged()
        if part == self._last_part:
            outputs = self._take_loss(turn, output)
        elif expected := self._unlike_activation(output, micro_batch, part):
            found = f"{tuple(output.shape)} of {output.dtype}" if torch.is_tensor(output) else None
            raise ValueError(
                f"part {part} returns {found or show(output)} on stage "
                f"{model.stage_of_part[part]}, but {model.name(part + 1)} expects {expected}"
            )
        else:
            outputs = self._codec.send(turn, output, keeps_aliases=True)
        if self.training:
            self._held[micro_batch, part] = _Held(
                [each for each in leaves if each.requires_grad],
                [each for each in outputs if each.requires_grad],
            )

    # ---- Backward. ----

    def _before_last_use(self, turn: _C.Turn) -> None:
        """The chunk's buckets start as the gradients of its last micro-batch come."""
        chunk = self._model.chunks[turn.chunk]
        if isinstance(chunk, DataParallel) and turn.micro_batch == self._batch.count - 1:
            chunk.reducer.begin()

    def backward(self, turn: _C.Turn) -> None:
        held = self._held[turn.micro_batch, turn.part]
        if turn.part == self._last_part:
            arrived = [torch.ones_like(each) for each in held.outputs]
        else:
            arrived = self._codec.receive(turn)[0]
        outputs = [o for o, each in zip(held.outputs, arrived, strict=True) if each is not None]
        gradients = [each for each in arrived if each is not None]
        results: Gradients
        if self._model.splits_backward:
            held.rest = SplitBackward(outputs, gradients, held.inputs)
        else:
            self._before_last_use(turn)
        if held.rest is not None and held.rest.is_possible:
            results = held.rest.input_gradients()
        else:
            del self._held[turn.micro_batch, turn.part]
            torch.autograd.backward(outputs, gradients)
            results = [each.grad for each in held.inputs]
        if turn.part > 0:
            self._codec.send(turn, [None if g is None else g.detach().to_dense() for g in results])

    def backward_weights(self, turn: _C.Turn) -> None:
        self._before_last_use(turn)
        held = self._held.pop((turn.micro_batch, turn.part), None)
        if held is not None and held.rest is not None:
            held.rest.accumulate_weight_gradients()
