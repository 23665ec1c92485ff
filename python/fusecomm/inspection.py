"""Looking into a communicator."""

from typing import Any

from fusecomm import _C


class Inspectable:
    """These are local, and work from any thread and after a failure. inspect.h has the details."""

    native: _C.Comm

    def last_calls(self) -> list[str]:
        """This rank's last 64, oldest first."""
        return self.native.last_calls().splitlines()

    def counters(self) -> dict[str, Any]:
        """Calls and bytes so far, and the rank that was waited for most."""
        return self.native.counters()

    def sharp_status(self) -> dict[str, Any]:
        """`active` is True, False, or None where there is no evidence."""
        return self.native.sharp_status()
