"""Weights that several parts of a pipeline share."""

from collections.abc import Sequence

import torch

from fusecomm import _C
from fusecomm.torch.backend.communicator import TensorCommunicator
from fusecomm.torch.backend.errors import refusal
from fusecomm.torch.backend.tensors import abi_count, abi_dtype
from fusecomm.torch.data_parallel import DataParallel
from fusecomm.torch.data_parallel.drift import DriftCheck


def _rounding_of(chunk: torch.nn.Module) -> tuple[int, ...] | None:
    """What decides how coarsely its averages are rounded, on this rank."""
    if not isinstance(chunk, DataParallel):
        return None
    options, comm = chunk.reducer.buckets.options, chunk.reducer.comm.native
    wire = int(options["wire_dtype"])
    return (
        (wire, options["no_error_feedback"], comm.hosts, comm.host)
        if wire == _C.DType.INT8
        else (wire,)
    )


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
        stages: TensorCommunicator,
        parameter: torch.nn.Parameter | None,
        chunks: Sequence[torch.nn.Module],
    ) -> None:
        """For both ends. The last gets the first's values."""
        if parameter is None:
            raise ValueError("with tied=True, the first and the last rank must give tied_parameter")
        ends = TensorCommunicator(
            stages.native.create_group([0, stages.size - 1]), parameter.device
        )
        self.parameter, self._ends = parameter, ends
        self._drift = DriftCheck(
            lambda: {"the tied weight": parameter},
            "the first and the last stage, here ranks 0 and 1,",
        )
        ends.broadcast([parameter])
        own = _rounding_of(chunks[0 if stages.rank == 0 else -1])
        if any(theirs != own for theirs in ends.all_gather(own)):
            raise refusal(
                "the two copies of the tied weight would drift apart: give the first and the last "
                "stage the same wire_dtype, and for int8 the same placement of replicas on hosts"
            )

    def check_copies(self) -> None:
        """Collective for the two ends, once a step."""
        self._drift.compare_if_due(self._ends, has_optimizer=False)

    def sum_gradients(self, runner: _C.Runner) -> None:
        parameter, own = self.parameter, self.parameter.grad
        if not parameter.requires_grad:
            runner.sum_tied(0, 0, _C.DType.FLOAT32, False)
            return
        total = (
            (torch.zeros_like(parameter) if own is None else own).detach().to_dense().contiguous()
        )
        if runner.sum_tied(
            total.data_ptr(), abi_count(total), abi_dtype(total.dtype), own is not None
        ):
            parameter.grad = total
