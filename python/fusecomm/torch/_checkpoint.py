"""Names that files hold, and that therefore cannot move.

Optimizer shards hold StateSlice. Pickled modules may hold the two names that are forwarded below.
"""

import importlib
import math
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import torch

from fusecomm.torch import _compat


class StateSlice(torch.Tensor):
    """Stands for a tensor of which it has the elements from `start` on, in `values`.

    torch.distributed.checkpoint saves and loads it as the boxes that those elements fill.
    """

    values: Any
    start: int

    def __new__(cls, values: torch.Tensor, start: int, shape: Sequence[int]) -> "StateSlice":
        made: StateSlice = _compat.make_wrapper_subclass(
            cls, shape, dtype=values.dtype, device=values.device
        )
        made.values, made.start = values, start
        return made

    def __init__(self, *_: object) -> None:
        pass

    @classmethod
    def __torch_dispatch__(
        cls, function: Any, _: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        """Only copies, such as async_save() makes."""
        aten, (of, *rest) = torch.ops.aten, arguments
        if function is aten.new_empty.default and tuple(rest[0]) == of.shape:
            return of.holding(function(of.values, of.values.shape, **keywords or {}))
        if function in (aten.clone.default, aten.detach.default, _compat.convert):
            return of.holding(function(of.values, **keywords or {}))
        raise TypeError(f"{function} needs whole state; this is one rank's shard")

    def holding(self, values: torch.Tensor) -> "StateSlice":
        return StateSlice(values, self.start, self.shape)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StateSlice({self.values}, start={self.start}, shape={tuple(self.shape)})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return StateSlice, (self.values, self.start, tuple(self.shape))

    def __deepcopy__(self, memo: dict[int, Any]) -> "StateSlice":
        return self.holding(self.values.clone())

    def _boxes(self) -> Iterator[tuple[torch.Size, torch.Tensor]]:
        shape, at, stop = self.shape, self.start, self.start + len(self.values)
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        while at < stop:
            corner = [at // stride % length for stride, length in zip(strides, shape, strict=True)]
            axis = next(i for i, each in enumerate(strides) if at % each == 0 and at + each <= stop)
            count = min((stop - at) // strides[axis], shape[axis] - corner[axis])
            box = self.values[at - self.start :][: count * strides[axis]]
            yield torch.Size(corner), box.view(*[1] * axis, count, *shape[axis + 1 :])
            at += box.numel()

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [ChunkStorageMetadata(corner, box.shape) for corner, box in self._boxes()]

    def __create_write_items__(self, name: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        properties = TensorProperties.create_from_tensor(self.values)
        return [
            WriteItem(
                MetadataIndex(name, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: Any) -> torch.Tensor:
        return dict(self._boxes())[index.offset]


torch.serialization.add_safe_globals([StateSlice])


def _forward(stored: str, name: str, home: str) -> None:
    def find(wanted: str) -> Any:
        if wanted != name:
            raise AttributeError(wanted)
        return getattr(importlib.import_module(f"fusecomm.torch.{home}"), name)

    sys.modules[f"fusecomm.torch.{stored}"] = module = ModuleType(f"fusecomm.torch.{stored}")
    vars(module)["__getattr__"] = find


_forward("layers", "Layers", "pipeline.layers")
_forward("_shards", "await_own_parameters", "optim.shards")
