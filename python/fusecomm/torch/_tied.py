"""Weights that several parts of a pipeline share."""

from collections.abc import Sequence
from ctypes import byref, c_int

import torch

from fusecomm import _abi, _binding
from fusecomm.torch._errors import refusal
from fusecomm.torch.communicator import Communicator
from fusecomm.torch.data_parallel import DataParallel


def assign_shared(chunks: Sequence[DataParallel]) -> None:
    """A parameter of several chunks on this rank is averaged by the first, after all have added."""
    first_with: dict[torch.Tensor, DataParallel] = {}
    for chunk in chunks if len(chunks) > 1 else ():
        buckets = chunk._reducer.buckets
        shared: set[torch.Tensor] = {
            p for p in chunk.parameters() if first_with.setdefault(p, chunk) is not chunk
        }
        if shared != buckets.averaged_elsewhere:
            buckets.averaged_elsewhere = shared
            buckets.refresh()
        for parameter in shared:
            owner = first_with[parameter]._reducer.buckets
            owner.refresh()
            if parameter in owner.gradients:
                owner.gradients[parameter].comes_last = True


def check_shared(parameter: torch.Tensor | None, chunks: Sequence[torch.nn.Module]) -> None:
    if not all(any(p is parameter for p in each.parameters()) for each in (chunks[0], chunks[-1])):
        raise ValueError(
            'in "zb-v" the first stage has both ends of the model, so tied_parameter must be one '
            "Parameter that both its chunks hold"
        )


class TiedWeight:
    """Between the first and the last stage."""

    def __init__(
        self,
        stages: Communicator,
        parameter: torch.nn.Parameter | None,
        chunks: Sequence[torch.nn.Module],
    ) -> None:
        """For both ends. The last gets the first's values."""
        if parameter is None:
            raise ValueError("with tied=True, the first and the last rank must give tied_parameter")
        ends = (c_int * 2)(0, stages.size - 1)
        pointer = _abi.get("comm_create_group", stages, ends, 2, byref(_binding.CommOptions()))
        self._ends = Communicator(pointer, _abi.Handle("comm", pointer, stages))
        self._ends._device = parameter.device
        self.parameter = parameter
        self._ends.broadcast([parameter])
        chunk = chunks[0 if stages.rank == 0 else -1]
        own = chunk._rounding() if isinstance(chunk, DataParallel) else None
        if any(theirs != own for theirs in self._ends.all_gather(own)):
            raise refusal(
                "the two copies of the tied weight would drift apart: give the first and the last "
                "stage the same wire_dtype, and for int8 the same placement of replicas on hosts"
            )

    def hold_back(self, chunk: DataParallel) -> None:
        """Its bucket must wait for sum_gradients()."""
        gradients = chunk._reducer.buckets.gradients
        if self.parameter in gradients:
            gradients[self.parameter].comes_last = True

    def sum_gradients(self) -> None:
        parameter = self.parameter
        own = [parameter.grad is not None, parameter.requires_grad, not parameter.requires_grad]
        produced, trainable, frozen = self._ends._maximum(own, "the tied weight")
        if trainable and frozen:
            raise refusal("the tied weight is frozen on one stage; freeze it on both or on neither")
        if not produced:
            return
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        total = gradient.detach().to_dense().contiguous()
        self._ends._sum(total, "the tied gradient")
        parameter.grad = total
