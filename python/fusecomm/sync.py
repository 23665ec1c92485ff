"""The fused gradient sync on NumPy arrays."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from fusecomm import _C
from fusecomm._arrays import Buffer, abi_dtype, array_at, view_of
from fusecomm.error_feedback import Residuals, State
from fusecomm.inspection import Inspectable
from fusecomm.non_finite import NonFinite, of_last_step


class Sync:
    """Averages named gradients in fused buckets. Creating it is collective.

    In a step, pass each gradient to add(), or write it to `gradients[name]` and call mark_ready().
    Then call finish().

    Args:
        comm: The Communicator whose ranks take part.
        tensors: An array of the right shape and dtype for each gradient, by name, in the order of
            the forward pass. Their values are not used.
        bucket_size: The most bytes in a bucket. A larger gradient gets a bucket to itself.
        average: If False, the result is the sum.
        wire_dtype: The type in which float32 gradients travel: "float32", "bfloat16", "float16" or
            "int8". The last is used only between hosts.
        find_non_finite: Finds out who made a result infinite or NaN; see `non_finite`.
        error_feedback: With "int8", what rounding has lost is added to the next step.

    Attributes:
        gradients: Each gradient's place in its bucket, by name. After finish() it holds the result,
            until the next step writes there.
    """

    def __init__(
        self,
        comm: Inspectable,
        tensors: Mapping[str, Any],
        *,
        bucket_size: int = 32 << 20,
        average: bool = True,
        wire_dtype: str = "float32",
        find_non_finite: bool = False,
        error_feedback: bool = True,
    ) -> None:
        wires = ("float32", "bfloat16", "float16", "int8")
        if wire_dtype not in wires or bucket_size < 1:
            raise ValueError(f"bucket_size must be at least 1, and wire_dtype one of {list(wires)}")
        arrays = {name: view_of(each) for name, each in tensors.items()}
        # Its own, so that other calls between its marks cannot fall among its buckets.
        own = comm.native.split(0, 0)
        assert own is not None
        self._native = _C.Sync(
            own,
            [(name, each.size, abi_dtype(each.dtype)) for name, each in arrays.items()],
            bucket_bytes=bucket_size,
            sum=not average,
            wire_dtype=_C.DType[wire_dtype.upper()],
            find_non_finite=bool(find_non_finite),
            no_error_feedback=not error_feedback,
        )
        self._indices = {name: index for index, name in enumerate(arrays)}
        quantised = {
            name: (self._indices[name], each.size)
            for name, each in arrays.items()
            if wire_dtype == "int8" and error_feedback and each.dtype == np.float32
        }
        self._residuals = Residuals(
            own,
            self._native,
            quantised,
            lambda shape: np.zeros(shape, np.float32),
            lambda row: int(row.ctypes.data),
        )
        self.gradients: Mapping[str, Any] = MappingProxyType(
            {
                name: array_at(self._native.view(index), each.shape, each.dtype, self._native)
                for index, (name, each) in enumerate(arrays.items())
            }
        )

    def mark_ready(self, name: str) -> None:
        """Says that a gradient has been written. A bucket starts once it is full.

        Args:
            name: The gradient's name. Leave `gradients[name]` alone until finish() has returned.
        """
        self._native.mark_ready(self._indices[name])

    def add(self, name: str, gradient: Any) -> None:
        """Copies a gradient to its bucket, and marks it ready.

        Args:
            name: The gradient's name.
            gradient: An array of the shape and dtype that were given for that name.
        """
        given, place = view_of(gradient), self.gradients[name]
        if (given.shape, given.dtype) != (place.shape, place.dtype):
            raise ValueError(
                f"'{name}' is {place.shape} of {place.dtype}, not {given.shape} of {given.dtype}"
            )
        if np.may_share_memory(given, place):
            given = given.copy()
        dense = Buffer(given, False)
        self._native.add(self._indices[name], dense.address)

    def finish(self) -> None:
        """Waits for all results, and ends the step. Collective.

        A gradient that this rank has not marked counts as zero.
        """
        self._native.finish()

    def state_dict(self) -> dict[str, Any]:
        """Returns this rank's share of what int8's rounding has lost. Call it between steps."""
        return self._residuals.get()

    def load_state_dict(self, state: State | Sequence[State]) -> None:
        """Restores what int8's rounding had lost. Call it between steps.

        Args:
            state: This rank's own state_dict(). If the ranks are now placed on hosts in another
                way, a list of all ranks'.
        """
        self._residuals.set([state] if isinstance(state, Mapping) else state)

    @property
    def non_finite(self) -> NonFinite | None:
        """With `find_non_finite`: who made the last result infinite or NaN, or None."""
        return of_last_step(self._native, list(self._indices))
