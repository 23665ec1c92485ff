"""Looking into a communicator."""

from typing import Any

from fusecomm import _C


class Inspectable:
    """Looks into a communicator. This is local, and works from any thread and after a failure."""

    native: _C.Comm

    def last_calls(self) -> list[str]:
        """Returns this rank's last 64 calls, oldest first, each "done", "pending" or "failed"."""
        return self.native.last_calls().splitlines()

    def counters(self) -> dict[str, Any]:
        """Returns the calls and bytes so far, and the rank that this one has waited for most.

        The keys are the fields of the C struct `fusecomm_counters`.
        """
        return self.native.counters()

    def sharp_status(self) -> dict[str, Any]:
        """Returns whether reductions happen in the InfiniBand switch, and if not, why.

        The keys are the fields of the C struct `fusecomm_sharp_status`. `active` is True, False, or
        None where there is no evidence.
        """
        return self.native.sharp_status()
