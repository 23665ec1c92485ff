"""Between two steps: a look at the job, and a commit as often as the overhead allows."""

import statistics
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import NamedTuple

from fusecomm.torch.backend.errors import Error
from fusecomm.torch.recovery.commits import Writer
from fusecomm.torch.recovery.job import Job
from fusecomm.torch.recovery.state import State

_SHARE_OF_TIME = 0.02
# The first commits are slow, and would say little of the later ones. So they follow each other.
_SECONDS_OF_TRIALS = 0.1
Stop = int | Callable[[], bool]


def never() -> bool:
    """The `stop` of a loop that a framework ends itself."""
    return False


class Call(NamedTuple):
    """Of steps(). After a restart it is known by its `stop` or by its number, since a script that
    resumes from a checkpoint makes fewer calls, and one with fewer ranks may have other stops."""

    stop: int | None  # None for a function.
    repeat: int  # How many had that `stop` before.
    number: int

    def matches(self, other: "Call") -> bool:
        return self[:2] == other[:2] or self.number == other.number

    def goes_beyond(self, other: "Call") -> bool:
        return self.stop is not None and other.stop is not None and self.stop > other.stop


class NewRankError(Error):
    """The ranks have just committed, and regroup to take in a process."""

    def __init__(self) -> None:
        super().__init__("a new rank is joining", "aborted")


class Loop:
    def __init__(self, job: Job) -> None:
        self.job, self.state, self._writer = job, State(), Writer(job)
        self.call = Call(None, 0, -1)
        self.step = 0  # The next.
        self.commit_every: int | None = None
        self._stop: Stop = 0
        self._calls: Counter[int | None] = Counter()
        self._is_due = True
        self._costs: deque[float] = deque(maxlen=3)
        self._committed_step, self._next_commit_at, self._spent = 0, 0.0, 0.0

    def next_call(self, stop: Stop) -> Call:
        number = None if callable(stop) else stop
        return Call(number, self._calls[number], self.call.number + 1)

    def enter(self, stop: Stop, start: int, commit_every: int | None) -> None:
        """At the start of a call of steps()."""
        if commit_every is not None and commit_every < 1:
            raise ValueError(f"commit_every is {commit_every}; it must be at least 1")
        self.step = self.step if self._calls else start
        self.call, self._stop = self.next_call(stop), stop
        self._calls[self.call.stop] += 1
        self.commit_every, self._is_due = commit_every, True

    def is_done(self) -> bool:
        return self._stop() if callable(self._stop) else self.step >= self._stop

    def note_rolled_back(self, step: int) -> None:
        """To a commit of this call, which need not be made again."""
        self.step = self._committed_step = step
        self._is_due = False

    def check(self, must_commit: bool = False) -> None:
        """Collective. A commit's header is its call and its step."""
        job = self.job
        steps = self.step - self._committed_step
        if self.commit_every is None:
            self._is_due |= must_commit or steps > 0 and time.monotonic() >= self._next_commit_at
        else:
            self._is_due |= must_commit or steps >= self.commit_every
        is_due, has_joiner = job.comm.maximum(
            [self._is_due, job.has_joiner()], "steps()", job.timeout
        )
        job.note_progress(self.step)
        if not is_due and not has_joiner:
            return
        began = time.monotonic()
        own = [not self.state.can_be_saved(), self.state.is_pipeline()]
        must_wait, needs_all = job.comm.maximum(own, "a commit", job.timeout)
        if must_wait:
            return
        job.needs_all = bool(needs_all)
        self._writer.commit((self.call, self.step), self.state.save())
        self._costs.append(time.monotonic() - began)
        self._spent += self._costs[-1]
        if self._spent > _SECONDS_OF_TRIALS:
            self._next_commit_at = began + statistics.median_low(self._costs) / _SHARE_OF_TIME
        self._is_due, self._committed_step = False, self.step
        if has_joiner:
            raise NewRankError
