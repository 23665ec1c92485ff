"""Which elements a sparse gradient has, while it travels as a dense one.

SparseAdam moves the rows that a gradient lists even if they are zero, so the values cannot tell.
"""

from typing import Any

import torch

from fusecomm.torch import _compat
from fusecomm.torch.backend.communicator import TensorCommunicator


class Sparsity:
    def __init__(self, parameter: torch.Tensor) -> None:
        self._parameter = parameter
        self._listed: torch.Tensor | None = None  # Over the sparse dimensions.
        self._version = -1  # Of the dense gradient, as the reducer has left it.
        self._hook: Any = None

    @property
    def is_listing(self) -> bool:
        return self._listed is not None

    def release(self) -> None:
        if self._hook is not None:
            self._hook.remove()

    def _add(self, sparse: torch.Tensor) -> None:
        if self._listed is None or self._listed.dim() != sparse.sparse_dim():
            shape = sparse.shape[: sparse.sparse_dim()]
            self._listed = torch.zeros(shape, dtype=torch.bool, device=sparse.device)
        self._listed[tuple(sparse.detach().coalesce().indices())] = True

    def _forget_if_zeroed(self) -> None:
        dense = self._parameter.grad
        if (
            dense is None
            or dense.is_sparse
            or _compat.version_of(dense) != self._version
            and not dense.any()
        ):
            self._listed = None

    def before_densifying(self) -> None:
        gradient = self._parameter.grad
        if gradient is None or not gradient.is_sparse:
            return
        self._listed = None
        self._add(gradient)
        if self._hook is None and self._parameter.requires_grad:

            @_compat.not_compiled
            def before_accumulating(incoming: torch.Tensor | None) -> None:
                if incoming is not None and incoming.is_sparse and _compat.accumulates_gradients():
                    self._forget_if_zeroed()
                    self._add(incoming)

            hook = torch.utils.hooks.unserializable_hook(before_accumulating)
            self._hook = self._parameter.register_hook(hook)

    def note_dense(self) -> None:
        """After the reducer has changed the gradient, or found none."""
        if self._listed is not None and (gradient := self._parameter.grad) is not None:
            self._version = -1 if gradient.is_sparse else _compat.version_of(gradient)
        else:
            self._listed = None

    def restore(self, comm: TensorCommunicator) -> None:
        """Collective. The gradient becomes sparse, with what it lists on any rank."""
        parameter, dense = self._parameter, self._parameter.grad
        self._forget_if_zeroed()
        own = self._listed
        (dimensions,) = comm.maximum([1 if own is None else own.dim()], "a sparse gradient")
        listed = torch.zeros(parameter.shape[:dimensions], device=parameter.device)
        if own is not None and own.dim() == dimensions:
            listed += own
        comm.sum(listed, "a sparse gradient")
        self._listed = None
        if dense is not None and not dense.is_sparse:
            is_set = (dense != 0).reshape(*listed.shape, -1).any(-1)
            indices = (is_set | (listed > 0)).nonzero().T
            parameter.grad = torch.sparse_coo_tensor(
                indices,
                dense[tuple(indices)],
                dense.shape,
                check_invariants=False,
                is_coalesced=True,
            )
