"""A weight that the first and the last stage of a pipeline share."""

from ctypes import byref, c_int

import torch

from fusecomm import _abi, _binding
from fusecomm.torch._errors import refusal
from fusecomm.torch.communicator import Communicator


class TiedWeight:
    def __init__(self, stages: Communicator, parameter: torch.nn.Parameter) -> None:
        """For both ends. The last gets the first's values."""
        ends = (c_int * 2)(0, stages.size - 1)
        pointer = _abi.get("comm_create_group", stages, ends, 2, byref(_binding.CommOptions()))
        self._ends = Communicator(pointer, _abi.Handle("comm", pointer, stages))
        self._ends._device = parameter.device
        self.parameter = parameter
        self._ends.broadcast([parameter])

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
