"""Between two steps: a look at the job, and a commit as often as the overhead allows."""

import contextlib
import statistics
import time
from collections import Counter, deque
from typing import Any

from fusecomm import _C
from fusecomm.torch.backend.errors import Error, refusal
from fusecomm.torch.recovery.caller import Caller
from fusecomm.torch.recovery.calls import Call, End, Header, Stop, never
from fusecomm.torch.recovery.commits import Reader, Writer
from fusecomm.torch.recovery.job import Job
from fusecomm.torch.recovery.past_calls import PastCalls
from fusecomm.torch.recovery.state import State

_SHARE_OF_TIME = 0.02
# The first commits are slow, and would say little of the later ones. So they follow each other.
_SECONDS_OF_TRIALS = 0.1


class NewRankError(Error):
    """The ranks have just committed, and regroup to take in a process."""

    def __init__(self) -> None:
        super().__init__("a new rank is joining", "aborted")


class Loop:
    def __init__(self, job: Job, past: PastCalls) -> None:
        self.job, self.past, self.state = job, past, State()
        self._writer = Writer(job.snapshots)
        self.call = Call(None, 0, -1, -1, 0)
        self.step = 0  # The next.
        self.commit_every: int | None = None
        self._stop: Stop = 0
        self._calls: Counter[int | None] = Counter()
        self._is_due = True
        self._costs: deque[float] = deque(maxlen=3)
        self._committed_step, self._next_commit_at, self._spent = 0, 0.0, 0.0
        # The end of the last call is staged, then committed, and kept once another call follows.
        self._is_end_owed = False
        self._staged_end: _C.Snapshots | None = None
        self._committed_end: _C.Snapshots | None = None

    def next_call(self, stop: Stop) -> Call:
        number = None if callable(stop) else stop
        serial = self.call.serial + (self._stop is not never)
        return Call(number, self._calls[number], self.call.number + 1, serial, self.step)

    def enter(self, stop: Stop, start: int, commit_every: int | None) -> None:
        """At the start of a call of steps()."""
        if commit_every is not None and commit_every < 1:
            raise ValueError(f"commit_every is {commit_every}; it must be at least 1")
        self.step = self.step if self._calls else start
        self._is_end_owed = bool(self._calls) and self._stop is not never
        self.call, self._stop = self.next_call(stop), stop
        self._calls[self.call.stop] += 1
        self.commit_every, self._is_due = commit_every, True

    def is_done(self) -> bool:
        return self._stop() if callable(self._stop) else self.step >= self._stop

    def note_rolled_back(self, step: int) -> None:
        """To a commit of this call, which need not be made again."""
        self.step = self._committed_step = step
        self._is_due = False

    def check(self) -> None:
        """Collective."""
        self.keep_end()
        job = self.job
        steps = self.step - self._committed_step
        if self.commit_every is None:
            self._is_due |= steps > 0 and time.monotonic() >= self._next_commit_at
        else:
            self._is_due |= steps >= self.commit_every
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
        self._writer.stage(Header(self.call, self.step), self.state.save())
        job.snapshots.commit(job.comm.native)
        self._costs.append(time.monotonic() - began)
        self._spent += self._costs[-1]
        if self._spent > _SECONDS_OF_TRIALS:
            self._next_commit_at = began + statistics.median_low(self._costs) / _SHARE_OF_TIME
        self._is_due, self._committed_step = False, self.step
        if has_joiner:
            raise NewRankError

    # ---- The end of a call. ----

    def stage_end(self, caller: Caller, has_stopped: bool = True) -> None:
        """Local, since a script that leaves the loop may be the only rank that does."""
        self._staged_end = self._committed_end = None
        # A state that lacks gradients will do for a replay, but must not become the last commit.
        writer = self._writer if self.state.can_be_saved() else Writer(_C.Snapshots())
        end = End(self.job.comm.native.original_ranks(), has_stopped, caller.save())
        writer.stage(Header(self.call, self.step, end), self.state.save())
        self._staged_end = writer.snapshots

    def note_left(self, caller: Caller) -> None:
        """By `break`, which cannot raise. If the end is not staged, its replay will be refused."""
        with contextlib.suppress(Exception):
            self.stage_end(caller, has_stopped=False)

    def commit_end(self) -> None:
        """Collective."""
        job, staged, self._staged_end = self.job, self._staged_end, None
        own = [staged is None, staged is job.snapshots, staged is not job.snapshots]
        if sum(job.comm.maximum(own, "the end of steps()", job.timeout)) == 1 and staged:
            staged.commit(job.comm.native)
            self._committed_end = staged

    def keep_end(self, attachment: Any = None) -> None:
        """Collective, at the start of the next call."""
        if self._is_end_owed:
            if self._committed_end is None:
                self.commit_end()
            if self._committed_end is not None:
                self.past.keep(self.job, Reader(self.job, source=self._committed_end), attachment)
            self.forget_end()

    def forget_end(self) -> None:
        self._is_end_owed, self._staged_end, self._committed_end = False, None, None

    def replay(self, reader: Reader, caller: Caller) -> None:
        """Collective. Gives the code after this call what it found at the end of that commit's."""
        self.state.restore(reader)
        self.adopt_end(reader.header, caller)

    def adopt_end(self, header: Header, caller: Caller) -> None:
        """Once the objects have their state."""
        assert header.end is not None
        self.step, comm = header.step, self.job.comm
        self.call = self.call._replace(serial=header.call.serial, start=header.call.start)
        caller.load(header.end.variables, comm.rank, comm.size, self.state.gpu())
        if header.end.has_stopped and callable(self._stop) and not self._stop():
            raise refusal(
                f"this call of steps() is taken for the one that ended before step {header.step}, "
                "but its function does not say to stop there. If the script has resumed from a "
                "checkpoint, pass start=; otherwise give steps() all that the function reads"
            )
