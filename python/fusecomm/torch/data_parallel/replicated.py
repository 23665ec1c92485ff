"""Which of a module's tensors are the same on all ranks, and which stay local as under DDP."""

from collections.abc import Iterator
from typing import Any

import torch

from fusecomm.torch import _compat
from fusecomm.torch.backend import extension


def _is_overridden(method: Any) -> bool:
    usual = torch.nn.Module.named_parameters, torch.nn.Module.named_buffers
    return getattr(method, "__func__", None) not in usual


class Replicated:
    def __init__(self, module: torch.nn.Module, has_buffers: bool) -> None:
        self._module, self.has_buffers = module, has_buffers
        self.ignored = _compat.names_that_ddp_ignores(module)

    def named_parameters(self) -> Iterator[tuple[str, torch.nn.Parameter]]:
        named = self._module.named_parameters()
        return (each for each in named if each[0] not in self.ignored) if self.ignored else named

    def forms(self) -> object:
        """It compares equal to an earlier one only if no parameter has come, gone or changed."""
        if _is_overridden(self._module.named_parameters):
            return object()
        return extension.load().forms_of(_compat.tensors_of(self._module, "parameters"))

    def local_parameters(self) -> list[torch.nn.Parameter]:
        named = self._module.named_parameters() if self.ignored else ()
        return [parameter for name, parameter in named if name in self.ignored]

    def buffers(self) -> list[torch.Tensor]:
        has_any = self.has_buffers and (
            _is_overridden(self._module.named_buffers)
            or _compat.tensors_of(self._module, "buffers")
        )
        named = self._module.named_buffers() if has_any else ()
        return [buffer for name, buffer in named if name not in self.ignored]

    def tensors(self) -> list[torch.Tensor]:
        return [parameter for _, parameter in self.named_parameters()] + self.buffers()
