"""Calls of steps() that the job has left behind, and that a restarted script comes to again.

They give no steps, but the code after each runs again, and may write files. So it must find the
state that it found the first time. Where that is gone, it must not run at all.
"""

from typing import Any

from fusecomm.torch.backend.errors import refusal
from fusecomm.torch.recovery.archive import Archive
from fusecomm.torch.recovery.calls import Call
from fusecomm.torch.recovery.commits import Reader
from fusecomm.torch.recovery.job import Job


class PastCalls:
    def __init__(self) -> None:
        self.archive = Archive()
        self.known: dict[int, tuple[Call, int]] = {}  # Each with its last step, by their serials.

    def keep(self, job: Job, reader: Reader, attachment: Any = None) -> None:
        """Collective. `reader` is of the commit at a call's end."""
        call, step, end = reader.header
        self.archive.keep(job, reader, end.originals, call.serial, (tuple(call), step), attachment)

    def survey(self, job: Job) -> None:
        """Collective, after the ranks have regrouped."""
        found = self.archive.survey(job).items()
        self.known = {serial: (Call(*call), step) for serial, (call, step) in sorted(found)}

    def serial_of(self, call: Call, latest: Call) -> int | None:
        """None unless the call is an earlier one than `latest`. It raises unless all from this one
        on can be replayed, since a file such as last.pt is right only after the last of them."""
        serial: int | None = call.serial
        if call.number == 0:  # The script may have resumed from a checkpoint.
            serial = next((n for n, each in self.known.items() if _is_same(call, *each)), None)
            if serial is None and latest.serial > 0 and call.start < latest.start:
                serial = -1
        if serial is None or serial >= latest.serial:
            return None
        if not all(each in self.known for each in range(serial, latest.serial)):
            raise refusal(
                f"the job is past the call of steps() that began at step {call.start}, and no "
                "longer has its state, so the code after it would overwrite its files with other "
                "weights. That state is missing if the disk had no room for it, if its copies were "
                "lost, or if the script left the loop but kept its iterator. Resume from a "
                "checkpoint, or call steps() once and save inside its loop"
            )
        return serial


def _is_same(first: Call, past: Call, last_step: int) -> bool:
    """A checkpoint may be from the middle of a call. With other ranks, the stops may differ."""
    if first.start == past.start and past.serial == 0:
        return True
    is_within = first.start == past.start or past.start < first.start < last_step
    return is_within and first.stop == past.stop
