"""The ranks of a job that outlives some of them: who is left, who comes, and when they go on."""

import itertools
import logging
import os
import re
import time
from typing import NamedTuple

from fusecomm import _C
from fusecomm.torch.backend.communicator import TensorCommunicator
from fusecomm.torch.backend.errors import Error

_LOSSES = ("peer lost", "timeout", "aborted")
_BACKENDS_LOSS = re.compile(rf"fusecomm: .*\[({'|'.join(_LOSSES)})\]", re.DOTALL)
_MOST_FAILURES = 10  # In a row, with no new step between them.
_SECONDS_FOR_A_SPARE = 2.0
_SECONDS_BEFORE_COPYING = 0.1  # A newcomer that is there by then saves copying state twice.
logger = logging.getLogger("fusecomm")


def is_loss(error: BaseException | None) -> bool:
    """Whether it comes of a rank that is gone, silent or regrouping, however it was wrapped."""
    seen = set()
    while error is not None and id(error) not in seen:
        if (
            error.status in _LOSSES
            if isinstance(error, Error)
            else _BACKENDS_LOSS.search(str(error))
        ):
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False


def default_timeout() -> float:
    return float(os.environ.get("FUSECOMM_TIMEOUT") or 1800)


def _number_in(variable: str) -> int | None:
    return int(os.environ[variable]) if os.environ.get(variable) else None


class _Report(NamedTuple):
    """What a rank brings to a meeting."""

    has_state: bool
    is_listening: bool
    has_finished: bool
    own_error: str | None
    cause: str
    failures: int
    stalls: int
    is_growing: bool
    furthest_step: int
    full_size: int
    needs_all: bool
    respawns: int | None  # How many more its launcher would start, when it started this one.


class Job:
    def __init__(self, comm: TensorCommunicator, timeout: float, is_new: bool) -> None:
        self.comm, self.timeout, self.snapshots = comm, timeout, _C.Snapshots()
        self.min_ranks: int | None = None
        self.wait_seconds = 0.0
        self.most_stalls = 1  # Failures in a row with no rank lost. A deadlock would come again.
        self.needs_all = False  # Its model is cut in a way that fewer ranks cannot take over.
        self.has_finished = False  # Some rank knows that all have done their work.
        self.full_size = 0 if is_new else comm.size
        self._listener: _C.Listener | None = None
        self._has_state, self._is_new = not is_new, is_new
        self._members = [] if is_new else comm.native.original_ranks()  # When they last went on.
        self._failures, self._furthest_step, self._cause = 0, -1, ""
        self._stalls, self._is_growing, self._is_whole = 0, False, True

    def listen(self, plan: str) -> None:
        try:
            self._listener = _C.Listener(plan) if os.environ.get("FUSECOMM_SECRET") else None
        except Error as error:
            logger.warning("no process can join through this rank: %s", error)

    def stop_listening(self) -> None:
        self._listener = None

    def has_joiner(self) -> bool:
        return self._listener is not None and self._listener.has_joiner()

    # ---- As the origin of PyTorch's groups. ----

    @property
    def has_changed_size(self) -> bool:
        return self.comm.size != self.full_size

    def create_group(
        self, ranks: list[int], timeout: float, gpu: int | None, sharp: _C.Sharp, reproducible: bool
    ) -> _C.Comm:
        return self.comm.native.create_group(ranks, timeout, gpu, sharp, reproducible)

    # ---- Failing and regrouping. ----

    def note_progress(self, step: int) -> None:
        if step > self._furthest_step:
            self._furthest_step, self._failures, self._stalls = step, 0, 0

    def abort(self, cause: str, is_failure: bool = True) -> None:
        """So that every rank comes to regroup, whatever group it waits in."""
        self._cause, self._failures = cause, self._failures + is_failure
        self._is_growing = not is_failure
        self.comm.native.abort_with_groups(cause)

    def regroup(self, own_error: str | None = None) -> None:
        """Collective, after abort() or joining. It returns once enough ranks have the last commit,
        or if it turns out that all had finished.

        An `own_error` ends the job, unless a rank is lost too and may have caused it.
        """
        try:
            self._regroup(own_error)
        except Error as error:
            if self.has_finished:
                return
            if not is_loss(error):  # A rank that was left out may well be replaced.
                _C.give_up()
            raise

    def _regroup(self, own_error: str | None) -> None:
        began, must_shrink = time.monotonic(), not self._is_new
        self._is_whole = True  # Until a rank turns out to be lost, or one joins.
        while True:
            if must_shrink:
                self._adopt(
                    self.comm.native.shrink(self.wait_seconds or self.timeout, self.timeout)
                )
            try:
                while not self._meet(own_error, began):
                    self._is_whole = False
                self._members, self._is_new = self.comm.native.original_ranks(), False
                return
            except Error as error:
                if error.status not in _LOSSES or "shrink: " in str(error):
                    raise
                must_shrink = True

    def _adopt(self, native: _C.Comm) -> None:
        self.comm = TensorCommunicator(native, self.comm.device)

    def _exchange_reports(self, own_error: str | None) -> list[_Report]:
        own = _Report(
            self._has_state,
            self._listener is not None,
            self.has_finished,
            own_error,
            self._cause,
            self._failures,
            self._stalls,
            self._is_growing,
            self._furthest_step,
            self.full_size,
            self.needs_all,
            _number_in("FUSECOMM_RESPAWNS"),
        )
        reports = list(itertools.starmap(_Report, self.comm.all_gather(tuple(own))))
        self.has_finished = any(each.has_finished for each in reports)
        self.needs_all = any(each.needs_all for each in reports)
        self.full_size = max(each.full_size for each in reports)
        self._furthest_step = max(each.furthest_step for each in reports)
        self._failures = max(each.failures for each in reports)
        self._stalls = max(each.stalls for each in reports)
        return reports

    def _check_worth_going_on(self, reports: list[_Report]) -> None:
        if not any(each.has_state for each in reports):
            raise Error(
                "every rank that had the job's state has died; restart from a checkpoint",
                "state lost",
            )
        self._is_whole &= self.comm.native.original_ranks() == self._members
        for rank, each in enumerate(reports if self._is_whole else ()):
            if each.own_error is not None:
                raise Error(f"rank {rank} has failed:\n{each.own_error}", "rank failed")
        self._stalls += self._is_whole and not any(each.is_growing for each in reports)
        if self._failures > _MOST_FAILURES or self._stalls > self.most_stalls:
            cause = next((each.cause for each in reports if each.cause), "see the log")
            raise Error(f"the job fails again and again, with no new step: {cause}", "futile")

    def _expects_replacement(self, reports: list[_Report]) -> bool:
        """For a rank that was just lost. Only `fusecomm run` says when none will come."""
        originals = self.comm.native.original_ranks()
        per_host = _number_in("FUSECOMM_LOCAL_SIZE") or 1
        return any(
            all(
                each.respawns != 0
                for other, each in zip(originals, reports, strict=True)
                if other // per_host == lost // per_host
            )
            for lost in set(self._members) - set(originals)
        )

    def _meet(self, own_error: str | None, began: float) -> bool:
        """False if another process has joined, so that they must meet again."""
        reports = self._exchange_reports(own_error)
        if self.has_finished:
            return True
        self._check_worth_going_on(reports)
        comm, needed = self.comm, self.full_size if self.needs_all else self.min_ranks or 1
        can_grow = any(each.is_listening for each in reports)
        patience = 0.0
        if can_grow and comm.size < needed:
            patience = self.timeout
        elif can_grow and self._expects_replacement(reports):
            for_a_spare = _SECONDS_FOR_A_SPARE if _number_in("FUSECOMM_SPARES") else 0
            patience = self.timeout if self.min_ranks is None else for_a_spare
        met, has_copies = time.monotonic(), False
        while True:
            now = time.monotonic()
            own = [self.has_joiner(), now < began + patience, now > met + _SECONDS_BEFORE_COPYING]
            has_joiner, waits, is_late = comm.maximum(own, "waiting for new ranks", self.timeout)
            if has_joiner and (
                grown := comm.native.grow(self._listener, self.wait_seconds or self.timeout)
            ):
                self._adopt(grown)
                return False
            if not has_copies and (is_late or not waits):
                self.snapshots.recover(comm.native)
                has_copies = self._has_state = True
                if waits and comm.rank == 0:
                    logger.warning("%d ranks are left, and wait for another", comm.size)
            if not waits:
                break
            time.sleep(0.02 if is_late else 0.002)
        if comm.size < needed:
            why = (
                "none has come" if can_grow else "none can join without FUSECOMM_SECRET and a port"
            )
            raise Error(
                f"{comm.size} ranks are left, but it takes {needed} (min_ranks), and {why}",
                "too few",
            )
        return True
