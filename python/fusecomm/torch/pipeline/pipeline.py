"""Pipeline parallelism on the library's runner."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, overload

import torch

from fusecomm import _C
from fusecomm.torch.backend import gpu
from fusecomm.torch.backend.communicator import Group, TensorCommunicator
from fusecomm.torch.backend.errors import Error
from fusecomm.torch.data_parallel import DataParallel
from fusecomm.torch.data_parallel.buckets import assign_shared
from fusecomm.torch.data_parallel.sync import TensorSync
from fusecomm.torch.optim.stages import Stages
from fusecomm.torch.pipeline.messages import Codec
from fusecomm.torch.pipeline.passes import MicroBatches, Model, Passes
from fusecomm.torch.pipeline.tied import TiedWeight, check_shared

_SCHEDULES = {
    "1f1b": _C.Schedule.ONE_F_ONE_B,
    "afab": _C.Schedule.AFAB,
    "zb-h1": _C.Schedule.ZB_H1,
    "zb-v": _C.Schedule.ZB_V,
}
Schedule = Literal["1f1b", "afab", "zb-h1", "zb-v"]
Keywords = Sequence[Mapping[str, Any]]


def _number_of(schedule: str) -> _C.Schedule:
    if schedule not in _SCHEDULES:
        raise ValueError(f"the schedule is {schedule!r}; it must be one of {tuple(_SCHEDULES)}")
    return _SCHEDULES[schedule]


def parts_of(stage: int, stages: int, chunks: int = 0, schedule: Schedule = "1f1b") -> list[int]:
    """Returns the numbers of the model's parts that a stage holds as its chunks.

    Args:
        stage: The stage's rank in the pipeline.
        stages: The number of stages.
        chunks: The number of parts on each stage. By default it is 1, or 2 in "zb-v".
        schedule: The Pipeline's schedule.
    """
    return _C.parts_of(_number_of(schedule), stage, stages, chunks)


def relay_loss(
    stages: TensorCommunicator, loss: float, *, evaluation: bool = False
) -> float | None:
    """Passes the last stage's loss on, for programs that run a pipeline without Pipeline.

    Args:
        stages: The pipeline's ranks, such as a Grid's `pp`.
        loss: The loss. Only the last stage's value is used.
        evaluation: If True, the call is collective, and all stages get the loss.

    Returns:
        The last stage's loss. Without `evaluation`, the stages between the first and the last get
        None.
    """
    value = _C.relay_loss(stages.native, loss, evaluation)
    return value if evaluation or stages.rank in (0, stages.size - 1) else None


class Pipeline:
    """Trains a model whose layers are divided among ranks. Creating it is collective.

    The model is cut into parts. Each rank is a stage, and holds the parts that parts_of() names,
    its chunks. What a part returns becomes the next one's arguments: a tuple by position, and a
    dict by keyword. An input is passed to the first part in the same way.

    Args:
        chunks: This rank's parts of the model. If each is wrapped in DataParallel, its gradients
            are averaged while the rest of the step runs.
        stages: The group that has one rank for each stage, or None for the whole job.
        loss: Takes the last part's output and a target, and returns their mean loss.
        micro_batches: Only the number to prepare for; each step has as many as it has inputs.
        activation_shape: A check that all parts but the last return one tensor of this shape. It
            may be a function of the micro-batch and the part.
        activation_dtype: The dtype that this check expects.
        schedule: The order of the passes: "1f1b" (one forward, one backward), "afab" (all forward,
            all backward), or the zero-bubble schedules "zb-h1" and "zb-v".
        contiguous: How many micro-batches a chunk takes in a row. By default, the fewest that work.
        overlap: Whether transfers run beside the computation.
        batch: Transfers that are posted together are one group, and complete together.
        tied: The first and the last part share a weight. All ranks must say so.
        tied_parameter: That weight, on the ranks of those two parts.
    """

    def __init__(
        self,
        chunks: Sequence[torch.nn.Module],
        stages: Group,
        *,
        loss: Callable[[Any, Any], torch.Tensor],
        micro_batches: int | None = None,
        activation_shape: Sequence[int] | Callable[[int, int], Sequence[int]] | None = None,
        activation_dtype: torch.dtype = torch.float32,
        schedule: Schedule = "1f1b",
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
        if any(chunk.reducer.recovery.survives for chunk in self._replicated):
            raise ValueError(
                "for a Pipeline, use fusecomm.torch.restartable instead of survive=True"
            )
        if micro_batches is not None and micro_batches < 1:
            raise ValueError("there must be at least one micro-batch")
        if tied_parameter is not None and not tied:
            raise ValueError("tied_parameter needs tied=True, on all ranks")
        if activation_shape is None and activation_dtype != torch.float32:
            raise ValueError("activation_dtype goes with activation_shape; leave both out")
        self._device = next(
            (p.device for chunk in chunks for p in chunk.parameters()), torch.device("cpu")
        )
        self._micro_batches = micro_batches or max(contiguous, 1)
        kind = _number_of(schedule)
        self._comm = comm = TensorCommunicator.of(stages, self._device)
        self._agree(activation_dtype=activation_dtype, tied=tied)
        on_cpu = self._device.type == "cpu"
        self._stream: Any = None if on_cpu else gpu.runtime.current_stream(self._device)
        self._runner = _C.Runner(
            comm.native,
            kind,
            micro_batches=self._micro_batches,
            chunks=len(chunks),
            contiguous=contiguous,
            tied=bool(tied) and schedule != "zb-v",
            overlap=bool(overlap),
            batch=bool(batch),
            stream=gpu.stream_of(self._device),
        )
        stage_of = {
            part: stage
            for stage in range(comm.size)
            for part in parts_of(stage, comm.size, len(chunks), schedule)
        }
        self._model = Model(
            self._chunks,
            loss,
            [stage_of[part] for part in sorted(stage_of)],
            splits_backward=schedule.startswith("zb"),
            activation_shape=activation_shape
            if activation_shape is None or callable(activation_shape)
            else lambda *_: activation_shape,
            activation_dtype=activation_dtype,
        )
        self._has_inputs = comm.rank == 0
        self._has_targets = comm.rank == self._model.stage_of_part[-1]
        self._tied = None
        if tied and self._has_inputs != self._has_targets:
            self._tied = TiedWeight(comm, tied_parameter, self._chunks)
        elif tied and self._has_inputs and schedule == "zb-v":
            check_shared(tied_parameter, self._chunks)
        counted_elsewhere = self._tied.parameter if self._tied and self._has_targets else None
        self._stages = Stages(comm, self._chunks, counted_elsewhere)
        self._stages.claim_chunks()
        self._training: list[int] = []  # The stages that have trainable parameters.

    @property
    def chunks(self) -> list[torch.nn.Module]:
        """This rank's parts of the model."""
        return list(self._chunks)

    def _agree(self, **settings: object) -> None:
        for rank, theirs in enumerate(self._comm.all_gather(settings)):
            for name, own in settings.items():
                if own != theirs[name]:
                    raise Error(
                        f"{name} is {own} on stage {self._comm.rank}, but {theirs[name]} on stage "
                        f"{rank}",
                        "mismatch",
                    )

    def train(
        self,
        inputs: Sequence[Any] = (),
        targets: Sequence[Any] = (),
        *,
        keywords: Keywords = (),
        tokens: Sequence[float] = (),
        scaler: "torch.amp.GradScaler | None" = None,
    ) -> float | None:
        """Runs all micro-batches, and sets the gradients to those of the mean loss. Collective.

        Args:
            inputs: An input for each micro-batch. Only the first part's stage needs them.
            targets: A target for each micro-batch. Only the last part's stage needs them.
            keywords: A dict for each micro-batch, which is passed to all of this rank's chunks.
            tokens: Beside the targets, the number of tokens in each micro-batch. The loss function
                must return the **mean** over them, unlike with DataParallel.set_token_count(). The
                gradients are then those of the mean over all tokens of all replicas.
            scaler: A GradScaler, on every stage. The loss is then scaled, and all stages see an
                overflow in any.

        Returns:
            This replica's mean loss on the first and the last stage, and None on the others.
        """
        batch, _ = self._begin("train()", inputs, targets, keywords, tokens, needs_targets=True)
        for chunk in self._chunks:
            chunk.zero_grad()
        reducers = [chunk.reducer for chunk in self._replicated]
        assign_shared([(each.module, each.buckets) for each in reducers])
        syncs = [each.prepare_pipeline() for each in reducers]
        for each in reducers:
            if self._tied is not None:
                each.buckets.send_last(self._tied.parameter)
        if reducers and self._has_targets:
            batch = batch.among(reducers[-1].comm)
        averaging = [each for each, sync in zip(reducers, syncs, strict=True) if sync is not None]
        passes = Passes(self._model, batch, self._codec(), training=True, scaler=scaler)
        flushed: list[TensorSync] = []

        def end_backward() -> None:
            if self._tied is not None:
                self._tied.sum_gradients(self._runner)
                self._tied.check_copies()
            flushed.extend(each.flush() for each in averaging)

        try:
            with self._running():
                steps = passes.forward, passes.backward, passes.backward_weights
                loss = self._runner.train(*steps, end_backward, syncs)
            for each, sync in zip(averaging, flushed, strict=True):
                sync.reset()
                each.publish()
        finally:
            for each in reducers:
                each.abandon()
        self._stages.note_gradients(self._training)
        if scaler is not None and scaler.is_enabled():
            self._share_overflow(scaler)
        return loss if self._comm.rank in (0, self._comm.size - 1) else None

    @overload
    def evaluate(
        self,
        inputs: Sequence[Any] = (),
        targets: Sequence[Any] = (),
        *,
        keywords: Keywords = (),
        tokens: Sequence[float] = (),
        return_outputs: Literal[False] = False,
    ) -> float: ...

    @overload
    def evaluate(
        self,
        inputs: Sequence[Any] = (),
        targets: Sequence[Any] = (),
        *,
        keywords: Keywords = (),
        tokens: Sequence[float] = (),
        return_outputs: Literal[True],
    ) -> tuple[float | None, list[Any]]: ...

    def evaluate(
        self,
        inputs: Sequence[Any] = (),
        targets: Sequence[Any] = (),
        *,
        keywords: Keywords = (),
        tokens: Sequence[float] = (),
        return_outputs: bool = False,
    ) -> float | tuple[float | None, list[Any]]:
        """Runs the forward passes alone, without gradients. Collective.

        Args:
            inputs: As for train().
            targets: As for train(). With `return_outputs` they may be left out.
            keywords: As for train().
            tokens: As for train(): each micro-batch's mean loss is weighted by its number.
            return_outputs: Also return the last part's outputs, which only its stage has.

        Returns:
            The mean loss, on every stage. With `return_outputs`, a pair of the loss, which is None
            without targets, and a list with the output for each micro-batch.
        """
        batch, has_loss = self._begin(
            "evaluate()", inputs, targets, keywords, tokens, needs_targets=not return_outputs
        )
        passes = Passes(
            self._model, batch, self._codec(), training=False, keeps_outputs=return_outputs
        )
        with torch.no_grad(), self._running():
            loss = self._runner.evaluate(passes.forward)
        return (loss if has_loss else None, passes.outputs) if return_outputs else loss

    def clip_grad_norm_(self, max_norm: float) -> float:
        """Clips the gradients of the whole model, over all stages. Collective.

        Args:
            max_norm: The largest 2-norm that they may have together.

        Returns:
            Their norm before clipping.
        """
        return self._stages.clip(max_norm)

    def _codec(self) -> Codec:
        return Codec(self._device, self._runner)

    def _begin(
        self,
        call: str,
        inputs: Sequence[Any],
        targets: Sequence[Any],
        keywords: Keywords,
        tokens: Sequence[float],
        needs_targets: bool,
    ) -> tuple[MicroBatches, bool]:
        """Collective. All stages learn the number of micro-batches, and whether there is a loss."""
        if isinstance(keywords, Mapping):
            raise TypeError("keywords must be a list, with a dict for each micro-batch")
        targets, tokens = (targets, tokens) if self._has_targets else ((), ())
        has_trainable = any(p.requires_grad for chunk in self._chunks for p in chunk.parameters())
        weights = [float(each) for each in tokens]
        count, target_count, token_count, most_keywords, negated_fewest, bad_tokens, *trains = (
            self._comm.maximum(
                [
                    len(inputs) if self._has_inputs else 0,
                    len(targets),
                    len(weights),
                    len(keywords),
                    -len(keywords) if len(keywords) else -(1 << 62),
                    not all(0 <= each < math.inf for each in weights),
                    *(
                        has_trainable and stage == self._comm.rank
                        for stage in range(self._comm.size)
                    ),
                ],
                call,
            )
        )
        self._training = [stage for stage, does in enumerate(trains) if does]
        if count == 0:
            raise ValueError("there are 0 inputs; the first stage gives one for each micro-batch")
        for name, given, is_needed in (
            ("targets", target_count, needs_targets),
            ("token counts", token_count, False),
            ("dicts of keywords", most_keywords, False),
            ("dicts of keywords", min(-negated_fewest, most_keywords), False),
        ):
            if given != count and (given or is_needed):
                raise ValueError(f"there are {given} {name} for {count} micro-batches")
        if bad_tokens:
            raise ValueError("a token count is negative or not finite")
        if count != self._micro_batches:
            self._runner.set_micro_batches(count)
            self._micro_batches = count
        total = sum(weights) if weights else count
        return MicroBatches(count, inputs, targets, keywords, weights, total), target_count > 0

    def _share_overflow(self, scaler: "torch.amp.GradScaler") -> None:
        scaler.scale(torch.zeros((), device=self._device))  # It starts with its first use.
        parameters = (parameter for chunk in self._chunks for parameter in chunk.parameters())
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        own = not torch.nn.utils.get_total_norm(gradients, math.inf).isfinite()
        for gradient in gradients if self._comm.maximum([own], "overflow")[0] else ():
            gradient.fill_(math.inf)

    @contextmanager
    def _running(self) -> Iterator[None]:
        for chunk in self._replicated:
            chunk.reducer.is_run_by_pipeline = True
        try:
            with self._on_own_stream():
                yield
        finally:
            for chunk in self._replicated:
                chunk.reducer.is_run_by_pipeline = False

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        """The runner's transfers follow the stream that was current when it was made."""
        current = None if self._stream is None else gpu.runtime.current_stream(self._device)
        if current is None or current.cuda_stream == self._stream.cuda_stream:
            yield
            return
        self._stream.wait_stream(current)
        with gpu.runtime.stream(self._stream):
            yield
        current.wait_stream(self._stream)
