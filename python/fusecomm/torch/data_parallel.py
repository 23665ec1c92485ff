"""Data parallelism with the gradients in the library's buckets."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from fusecomm import _abi, _binding
from fusecomm.torch._memory import abi_dtype
from fusecomm.torch._sync import Sync
from fusecomm.torch.backend import Sharp
from fusecomm.torch.communicator import Communicator, Group


def _is_bytewise_copy(source: torch.Tensor, target: torch.Tensor) -> bool:
    return (
        type(source) is torch.Tensor
        and source.is_cpu
        and source.layout == torch.strided
        and source.dtype == target.dtype
        and (source.shape, source.stride()) == (target.shape, target.stride())
        and not (source.is_conj() or source.is_neg())
    )


class DataParallel(torch.nn.Module):
    """Averages gradients over a group's ranks while backward runs, like DistributedDataParallel.

    Creating it is collective, and copies rank 0's parameters and buffers to all. Each gradient is
    a view into a bucket, so keep a clone of one that must outlast the next backward pass.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        group: Group = None,
        *,
        bucket_size: int = 32 << 20,
        first_bucket_size: int = 0,
        wire_dtype: torch.dtype = torch.float32,
        broadcast_buffers: bool = True,
        sharp: Sharp | None = None,
    ) -> None:
        super().__init__()
        self.module = module
        self._named = {name: p for name, p in module.named_parameters() if p.requires_grad}
        devices = {p.device for p in self._named.values()}
        if len(devices) != 1:
            raise ValueError(
                f"the trainable parameters must be on one device, not on {len(devices)}"
            )
        if bucket_size < 1:
            raise ValueError(f"bucket_size is {bucket_size}; it must be at least 1 byte")
        mode = _binding.SHARP_DATA_PARALLEL if sharp is None else _abi.sharp_mode(sharp)
        self._comm = Communicator.of(group, devices.pop(), mode)
        self._options = {
            "bucket_bytes": bucket_size,
            "first_bucket_bytes": first_bucket_size,
            "wire_dtype": abi_dtype(wire_dtype),
        }
        self._broadcast_buffers = broadcast_buffers
        self._frozen = [(name, p) for name, p in module.named_parameters() if not p.requires_grad]
        self._wants_sync = self._syncs = True
        self._in_pipeline = False
        self._marked: set[int] | None = None  # Only during a backward pass that communicates.
        self._plan()
        self._comm.broadcast([*module.parameters(), *module.buffers()])

        this = weakref.proxy(self)
        hooks = [
            p.register_post_accumulate_grad_hook(lambda _, index=index: this._on_gradient(index))
            for index, p in enumerate(self._named.values())
        ]
        weakref.finalize(self, lambda: [hook.remove() for hook in hooks])

    @property
    def collectives(self) -> int:
        """How many it has started for gradients and parameters."""
        return int(_abi.api.fusecomm_sync_collectives(self._sync.handle))

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients of forward passes in here accumulate, until one outside averages their sum."""
        before, self._wants_sync = self._wants_sync, False
        try:
            yield
        finally:
            self._wants_sync = before

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        if self._in_pipeline or not torch.is_grad_enabled():
            return self.module(*arguments, **keywords)
        self._check_usable()
        if self._broadcast_buffers and self._syncs:
            self._comm.broadcast(list(self.module.buffers()))
        self._syncs = self._wants_sync
        output = self.module(*arguments, **keywords)
        # The step must end with the outermost backward pass, not with one inside a checkpoint.
        this = weakref.ref(self)
        for leaf in tree_leaves(output):
            if isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None:
                leaf.register_hook(lambda _: DataParallel._begin_step(this()))
        return output

    def _check_usable(self) -> None:
        if self._marked is not None and torch._C._current_graph_task_id() == -1:
            raise RuntimeError(
                "the last backward pass did not finish, so the ranks are out of step; "
                "wrap the model anew"
            )
        for name, parameter in self._frozen:
            if parameter.requires_grad:
                raise RuntimeError(f"'{name}' was frozen when the model was wrapped; wrap it anew")

    def _plan(self, **sharding: int) -> None:
        self._views: list[torch.Tensor] = []
        self.__dict__.pop("_sync", None)  # Its buckets go before the new ones come.
        self._sync = Sync(self._comm, self._named, **self._options, **sharding)
        self._views = [self._sync.view("view", index) for index in range(len(self._named))]
        self._unused: bytes | None = None  # Until a step has ended.
        self._versions: list[int] = []
        self._sharded = sharding.get("sharding", 1) > 1

    def _begin_step(self: "DataParallel | None") -> None:
        if self is not None and self._syncs and self._marked is None:
            self._marked = set()
            torch.autograd.Variable._execution_engine.queue_callback(self._end_step)

    def _move_to_bucket(self, index: int) -> None:
        parameter, view = self._sync.parameters[index], self._views[index]
        gradient = parameter.grad
        if gradient is None or gradient is view:
            return
        with torch.no_grad():
            view.copy_(gradient.to_dense())
        parameter.grad = view

    def _on_gradient(self, index: int) -> None:
        if self._in_pipeline:
            self._move_to_bucket(index)
            self._sync.mark_ready(index)
            return
        self._begin_step()
        if self._marked is None:
            self._move_to_bucket(index)
            return
        parameter, view = self._sync.parameters[index], self._views[index]
        gradient = parameter.grad
        if gradient is not None and gradient is not view and _is_bytewise_copy(gradient, view):
            # The library's copy goes around the cache, which is twice as fast as PyTorch's.
            self._sync.add(index, gradient)
            parameter.grad = view
        else:
            self._move_to_bucket(index)
            self._sync.mark_ready(index)
        self._marked.add(index)

    def _end_step(self) -> None:
        assert self._marked is not None
        if len(self._marked) < len(self._views):
            for index, parameter in enumerate(self._sync.parameters):
                if index not in self._marked and parameter.grad is not None:
                    self._on_gradient(index)
        self._sync.finish()
        self._publish()
        self._marked = None

    def _publish(self) -> None:
        """Gives this rank the gradients that only others produced."""
        self._unused = self._sync.unused()
        for parameter, view, unused in zip(
            self._sync.parameters, self._views, self._unused, strict=True
        ):
            if not unused and parameter.grad is None:
                parameter.grad = view
        self._versions = [view._version for view in self._views]
