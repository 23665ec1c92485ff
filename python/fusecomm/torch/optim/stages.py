"""The norm of a model whose parts are on several stages of a pipeline."""

import functools
import math
import weakref
from collections.abc import Sequence

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from fusecomm.torch import _compat
from fusecomm.torch.backend.communicator import TensorCommunicator
from fusecomm.torch.backend.errors import refusal
from fusecomm.torch.backend.step_hooks import parameters_of
from fusecomm.torch.optim import clipping

# By chunk, so that it lasts as long as they do, even if their Pipeline is collected.
stages_of: "weakref.WeakKeyDictionary[torch.nn.Module, Stages]" = weakref.WeakKeyDictionary()


class Stages:
    def __init__(
        self,
        comm: TensorCommunicator,
        chunks: Sequence[torch.nn.Module],
        counted_elsewhere: torch.Tensor | None,
    ) -> None:
        self._comm, self._counted_elsewhere = comm, counted_elsewhere
        self._chunks = list(map(weakref.ref, chunks))
        # From a training step until an optimizer's: the stages that have anything to train.
        self._training: tuple[int, ...] = ()
        self._groups = {tuple(range(comm.size)): comm}
        self.count = comm.size
        if comm.size > 1:
            _extend_pytorchs_clipping()

    def _living_chunks(self) -> list[torch.nn.Module]:
        return [chunk for each in self._chunks if (chunk := each()) is not None]

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for chunk in self._living_chunks() for parameter in chunk.parameters()]

    def note_gradients(self, training: Sequence[int]) -> None:
        self._training = tuple(training)
        self.claim_chunks()

    def claim_chunks(self) -> None:
        stages_of.update(dict.fromkeys(self._living_chunks(), self))

    def note_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._training and not set(self.parameters()).isdisjoint(parameters_of(optimizer)):
            self._training = ()

    def clip(self, max_norm: float) -> float:
        """Collective."""
        return clipping.clip(
            self._living_chunks(),
            max_norm,
            sum_over_stages=lambda squares: self._comm.total(squares, "clip_grad_norm_()"),
            counted_elsewhere=self._counted_elsewhere,
        )

    def has_any_of(self, gradients: Sequence[torch.Tensor]) -> bool:
        """An empty list counts for a stage that has got no gradients."""
        if len(self._training) < 2 or self._comm.rank not in self._training:
            return False
        own = {id(p.grad) for p in self.parameters() if p.grad is not None}
        return not own.isdisjoint(map(id, gradients)) or not own and not gradients

    def total_norm(self, gradients: Sequence[torch.Tensor], order: float) -> torch.Tensor:
        """Collective among the stages that train."""
        if not {id(p.grad) for p in self.parameters() if p.grad is not None} <= set(
            map(id, gradients)
        ):
            raise refusal(
                "clip_grad_norm_() got only some of a stage's parameters, so it is not known which "
                "of the other stages' count. Give it all, or for a norm of this stage alone use "
                "get_total_norm() and clip_grads_with_norm_()"
            )
        twice = None if self._counted_elsewhere is None else self._counted_elsewhere.grad
        own = [each for each in gradients if each is not twice]
        if self._training not in self._groups:
            native = self._comm.native.create_group(list(self._training))
            self._groups[self._training] = TensorCommunicator(native)
        comm = self._groups[self._training]
        norms = torch.zeros(comm.size, dtype=torch.float64, device="cpu")
        like = torch.nn.utils.get_total_norm(own, order)
        norms[comm.rank] = like.item() if own else (0 if order >= 0 else math.inf)
        comm.sum(norms, "torch.nn.utils.clip_grad_norm_()")
        norm: torch.Tensor = torch.linalg.vector_norm(norms, order)
        return norm.to(like)


def _norm_across_stages(gradients: Sequence[torch.Tensor], order: float) -> torch.Tensor | None:
    stages = next((each for each in stages_of.values() if each.has_any_of(gradients)), None)
    return None if stages is None else stages.total_norm(gradients, order)


@_compat.not_compiled
def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    for stages in stages_of.values():
        stages.note_step(optimizer)


@functools.cache
def _extend_pytorchs_clipping() -> None:
    _compat.override_norm_for_clipping(_norm_across_stages)
    register_optimizer_step_post_hook(_after_step)
