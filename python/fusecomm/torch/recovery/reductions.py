"""The results of all_reduce() between two calls of steps(), when recovering in place.

A new rank goes through that code alone, and may write a validation loss to a file or choose the
best model by it. So it gets the results that the job had. Its other collectives are refused.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from fusecomm.torch import _compat

_MOST_BYTES, _BYTES_OF_AN_ENTRY = 4 << 20, 256


class Reductions:
    def __init__(self) -> None:
        self._results: list[torch.Tensor] = []
        self._room = 0
        self._undo: Callable[[], None] = lambda: None

    def record(self) -> None:
        self.take()
        self._room, self._undo = _MOST_BYTES, _compat.around_all_reduce(self._recording)

    def replay(self, results: list[torch.Tensor]) -> None:
        self.take()
        self._results, self._undo = results[::-1], _compat.around_all_reduce(self._replaying)

    def take(self) -> list[torch.Tensor]:
        """Ends either, and gives what was recorded."""
        self._undo()
        results, self._results, self._undo = self._results, [], lambda: None
        return [each.cpu() for each in results]

    def _recording(
        self, group: Any, tensor: torch.Tensor, is_async: bool, start: Callable[[], Any]
    ) -> Any:
        work = start()
        if group.size() == dist.get_world_size():
            self._room -= tensor.numel() * tensor.element_size() + _BYTES_OF_AN_ENTRY
            if is_async or self._room < 0 or type(tensor) is not torch.Tensor:
                self._undo()
                return work
            if work is not None:
                work.wait()
            self._results.append(tensor.detach().clone())
        return work

    def _replaying(
        self, group: Any, tensor: torch.Tensor, is_async: bool, start: Callable[[], Any]
    ) -> Any:
        forms = [(each.shape, each.dtype) for each in (tensor, *self._results[-1:])]
        if is_async or group.size() != dist.get_world_size() or forms[1:] != forms[:1]:
            return start()
        tensor.data.copy_(self._results.pop())
        return None
