"""The fused gradient sync on NumPy arrays."""

from collections.abc import Mapping, Sequence
from ctypes import byref
from types import MappingProxyType
from typing import Any

import numpy as np

from fusecomm import _abi, _binding
from fusecomm._arrays import Buffer, abi_dtype, array_at, view_of
from fusecomm._residuals import Residuals, State
from fusecomm.non_finite import NonFinite, of_last_step


class Sync:
    """Averages named gradients in fused buckets. Give them in the order of the forward pass.

    In a step, write each gradient to `gradients[name]` and call mark_ready(name), or call add();
    then finish(). `gradients` then holds the averages, until the next step writes there.
    A `wire_dtype` of "int8" is used only between hosts.
    """

    def __init__(
        self,
        comm: Any,
        tensors: Mapping[str, Any],
        *,
        bucket_size: int = 32 << 20,
        average: bool = True,
        wire_dtype: str = "float32",
        find_non_finite: bool = False,
        error_feedback: bool = True,
    ) -> None:
        wires = {
            "float32": _binding.FLOAT32,
            "bfloat16": _binding.BFLOAT16,
            "float16": _binding.FLOAT16,
            "int8": _binding.INT8,
        }
        if wire_dtype not in wires or bucket_size < 1:
            raise ValueError(f"bucket_size must be at least 1, and wire_dtype one of {list(wires)}")
        arrays = {name: view_of(each) for name, each in tensors.items()}
        listed = (_binding.Tensor * len(arrays))(
            *(
                _binding.Tensor(name.encode(), each.size, abi_dtype(each.dtype))
                for name, each in arrays.items()
            )
        )
        options = _binding.SyncOptions(
            bucket_bytes=bucket_size,
            sum=not average,
            wire_dtype=wires[wire_dtype],
            find_non_finite=find_non_finite,
            no_error_feedback=not error_feedback,
        )
        # Its own, so that other calls between its marks cannot fall among its buckets.
        own = _abi.Handle("comm", _abi.get("comm_split", comm, 0, 0, None))
        pointer = _abi.get("sync_create", own, listed, len(listed), byref(options))
        self._handle = _abi.Handle("sync", pointer, own)
        self._indices = {name: index for index, name in enumerate(arrays)}
        quantised = {
            name: (self._indices[name], each.size)
            for name, each in arrays.items()
            if wire_dtype == "int8" and error_feedback and each.dtype == np.float32
        }
        self._residuals = Residuals(
            own,
            self._handle,
            quantised,
            lambda shape: np.zeros(shape, np.float32),
            lambda row: int(row.ctypes.data),
        )
        self.gradients: Mapping[str, Any] = MappingProxyType(
            {
                name: array_at(
                    _abi.get("sync_view", self._handle, index).value,
                    each.shape,
                    each.dtype,
                    self._handle,
                )
                for index, (name, each) in enumerate(arrays.items())
            }
        )

    def mark_ready(self, name: str) -> None:
        """Its bucket starts when that is full. Until finish(), leave the gradient alone."""
        _abi.call("sync_mark_ready", self._handle, self._indices[name])

    def add(self, name: str, gradient: Any) -> None:
        """Copies `gradient` to its bucket, and marks it ready."""
        given, place = view_of(gradient), self.gradients[name]
        if (given.shape, given.dtype) != (place.shape, place.dtype):
            raise ValueError(
                f"'{name}' is {place.shape} of {place.dtype}, not {given.shape} of {given.dtype}"
            )
        if np.may_share_memory(given, place):
            given = given.copy()
        _abi.call("sync_add", self._handle, self._indices[name], Buffer(given, False))

    def finish(self) -> None:
        """Collective. A gradient that this rank has not marked counts as zero."""
        _abi.call("sync_finish", self._handle)

    def state_dict(self) -> dict[str, Any]:
        """Between steps. This rank's share of what int8's error feedback still owes."""
        return self._residuals.get()

    def load_state_dict(self, state: State | Sequence[State]) -> None:
        """Takes this rank's own, or for another placement on hosts a list of all ranks'."""
        self._residuals.set([state] if isinstance(state, Mapping) else state)

    @property
    def non_finite(self) -> NonFinite | None:
        """With find_non_finite: who made the last step's result infinite or NaN, if it is."""
        return of_last_step(self._handle, list(self._indices))
