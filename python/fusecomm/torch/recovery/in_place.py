"""DataParallel(survive=True): the same commits, but what the script has built is repaired in place.

A loop cannot catch what its body raises. So after a loss the rest of that turn needs no other rank,
and the job rolls back before the next.
"""

import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from fusecomm.torch.backend import extension, gpu
from fusecomm.torch.backend.communicator import TensorCommunicator
from fusecomm.torch.backend.errors import Error, refusal
from fusecomm.torch.data_parallel import DataParallel
from fusecomm.torch.data_parallel.recovery import Recovery
from fusecomm.torch.data_parallel.reducer import Reducer
from fusecomm.torch.optim.sharded_optimizer import ShardedOptimizer
from fusecomm.torch.recovery import newcomer, process_groups, restart
from fusecomm.torch.recovery.between_calls import go_on_from_now
from fusecomm.torch.recovery.caller import Caller
from fusecomm.torch.recovery.calls import Call, Stop
from fusecomm.torch.recovery.commits import Reader
from fusecomm.torch.recovery.job import Job, default_timeout, is_loss, logger
from fusecomm.torch.recovery.loop import Loop, NewRankError
from fusecomm.torch.recovery.parts import Shards, flattened
from fusecomm.torch.recovery.past_calls import PastCalls
from fusecomm.torch.recovery.reductions import Reductions


def _inner(optimizer: Any) -> Any:
    return optimizer.partition.inner if isinstance(optimizer, ShardedOptimizer) else optimizer


def _describe(each: Any) -> object:
    policy = each.partition.policy if isinstance(each, ShardedOptimizer) else None
    return type(_inner(each)).__name__, policy


class _UnderRestarts(Recovery):
    def steps(self, stop: Stop, *objects: Any, **options: Any) -> Iterator[tuple[int, int, int]]:
        return restart.steps(
            stop, *objects, start=options["start"], commit_every=options["commit_every"]
        )


def recovery_of(model: DataParallel) -> Recovery:
    return InPlace(model) if restart.current is None else _UnderRestarts()


class InPlace(Recovery):
    survives = True

    def __init__(self, model: DataParallel) -> None:
        reducer = model.reducer
        self._reducer: Reducer = weakref.proxy(reducer)
        layout = [
            (n, t.shape, t.dtype)
            for n, t in reducer.module.state_dict().items()
            if torch.is_tensor(t)
        ]
        buckets = reducer.buckets
        self._plan = layout, buckets.options, buckets.tunes, reducer.replicated.has_buffers
        is_world = model.process_group is dist.group.WORLD
        self._groups = process_groups.ProcessGroups() if is_world else None
        self._loop: Loop | None = None
        self._is_in_loop = False
        self._is_new = newcomer.is_outside()  # Until it has the job's state.
        self._must_regroup = self._must_roll_back = self._is_new
        # The call of steps() in which the ranks are to roll back.
        self._awaited: Call | None = None
        self._compares_rates = False
        self._reductions = Reductions()
        weakref.finalize(self, self._reductions.take)
        self._results: list[torch.Tensor] = []  # Of the reductions before this call of steps().

    @property
    def is_step_dropped(self) -> bool:  # type: ignore[override]
        is_excused = self._is_in_loop and extension.load().has_excused()
        return self._loop is not None and self._must_roll_back or is_excused

    # ---- During a step. ----

    def run(self, work: Callable[[], object], *, decides_step: bool = False) -> None:
        if not self._is_in_loop:
            work()
            return
        try:
            if not self.is_step_dropped:
                work()
                if decides_step:
                    gpu.check(self._reducer.comm.device)
        except Error as error:
            self._note(error)
        if decides_step and self.is_step_dropped:
            self._fail("a call of a process group has failed")
            self._reducer.drop_step()

    def _note(self, error: Error) -> None:
        if not is_loss(error):
            raise error
        self._fail(str(error), is_failure=not isinstance(error, NewRankError))

    def _fail(self, cause: str, is_failure: bool = True) -> None:
        assert self._loop is not None
        if not self._must_regroup:
            self._must_regroup = self._must_roll_back = True
            self._loop.job.abort(cause, is_failure)
            if self._groups is not None:
                process_groups.abort_all()

    # ---- Between steps. ----

    def steps(self, stop: Stop, *objects: Any, **options: Any) -> Iterator[tuple[int, int, int]]:
        given = list(flattened(objects))
        if any(isinstance(_inner(each), torch.optim.LBFGS) for each in given):
            raise refusal(
                "survive=True cannot drop a step of LBFGS halfway; use fusecomm.torch.restartable"
            )
        loop = self._loop = self._loop or self._begin(given)
        job, caller = loop.job, Caller()
        job.min_ranks, job.wait_seconds = options["min_ranks"], options["wait_seconds"]
        loop.enter(stop, options["start"], options["commit_every"])
        loop.state.register(given)
        self._results = self._reductions.take()
        watch = loop.state.watch_optimizers()
        try:
            while self._meet(loop, caller):
                loop.step, self._is_in_loop = loop.step + 1, True
                self._excuse(reductions=True)
                yield loop.step - 1, job.comm.rank, job.comm.size
                if self.is_step_dropped:
                    self._fail("a call of a process group has failed")
        except GeneratorExit:
            if not self.is_step_dropped and caller.is_leaving_loop():
                loop.note_left(caller)
                self._reductions.record()
            raise
        finally:
            watch.remove()
            self._is_in_loop = False
            is_behind = self._must_roll_back and self._awaited is not None
            self._excuse(reductions=is_behind and not self._is_new)

    def _excuse(self, reductions: bool) -> None:
        if self._groups is not None:
            extension.load().excuse(reductions, is_outside=self._is_new)

    def _begin(self, objects: list[Any]) -> Loop:
        comm, plan = self._reducer.comm, repr((self._plan, list(map(_describe, objects))))
        timeout = comm.timeout or default_timeout()
        if self._is_new:
            ordinal = gpu.ordinal_of(self._reducer.buckets.device())
            comm = TensorCommunicator(newcomer.join(plan, timeout, ordinal), comm.device)
        job = Job(comm, timeout, self._is_new)
        job.most_stalls = 5
        if self._groups is not None:
            job.listen(plan)
        return Loop(job, PastCalls())

    def _meet(self, loop: Loop, caller: Caller) -> bool:
        """Whether there is another step to take in this call."""
        self._is_in_loop = False
        while True:
            if self._must_regroup:
                loop.job.regroup()
                self._must_regroup, self._awaited = False, None
            try:
                if self._must_roll_back and not self._roll_back(loop, caller):
                    return False
                self._compare_rates(loop)
                loop.keep_end(self._results)
                is_done = loop.is_done()
                loop.check()
                if is_done:
                    loop.stage_end(caller)
                    loop.commit_end()
                    self._reductions.record()
                return not is_done
            except Error as error:
                self._note(error)

    def _compare_rates(self, loop: Loop) -> None:
        if self._compares_rates:
            rates = [
                float(g.get("lr") or 0) for each in loop.state.optimizers for g in each.param_groups
            ]
            own = zlib.crc32(repr(rates).encode())
            most, least = loop.job.comm.maximum([own, -own], "the learning rates")
            if most != -least:
                raise refusal("the ranks' learning rates differ; give steps() the scheduler too")

    # ---- Rolling back. ----

    def _catch_up(self, loop: Loop) -> Call:
        """Collective. The latest call of steps() that any rank has come to."""
        job = loop.job
        calls = job.comm.all_gather(None if self._is_new else tuple(loop.call))
        if not any(calls):
            raise Error(
                "every rank that had the model has died; restart from a checkpoint", "state lost"
            )
        latest = max((Call(*each) for each in calls if each), key=lambda each: each.number)
        self._compares_rates = bool(
            job.comm.maximum([self._compares_rates or None in calls], "new ranks")[0]
        )
        loop.past.survey(job)
        if latest.serial > 0 and latest.serial - 1 not in loop.past.known:  # It was yet to be kept.
            reader = Reader(job)
            if reader.ranks and reader.header.end and reader.header.call.serial < latest.serial:
                loop.past.keep(job, reader, max(job.comm.all_gather(self._results), key=len))
                loop.past.survey(job)
        if None not in calls:  # No replay will make anew the copies that were lost.
            loop.past.archive.mend(job)
        return latest

    def _serve_replays(self, loop: Loop, wanted: int | None, caller: Caller) -> None:
        """Collective. Until this rank has replayed the call that it wants, or no rank wants any."""
        job = loop.job
        while wishes := [each for each in job.comm.all_gather(wanted) if each is not None]:
            is_ours = min(wishes) == wanted
            reader, results = loop.past.archive.open(job, min(wishes), is_alone=is_ours)
            if is_ours:
                loop.replay(reader, caller)
                self._reductions.replay(results or [])
                return
            reader.finish()

    def _roll_back(self, loop: Loop, caller: Caller) -> bool:
        """Collective. False if this rank must first come to a later call of steps()."""
        self._awaited = self._awaited or self._catch_up(loop)
        if not self._is_new and loop.call.serial < self._awaited.serial:
            return False
        past = loop.past.serial_of(loop.call, self._awaited) if self._is_new else None
        self._serve_replays(loop, past, caller)
        if past is not None:
            return False
        loop.forget_end()
        has_replayed = self._is_new and loop.call.number > 0
        job, reducer = loop.job, self._reducer
        loop.call, self._awaited = self._awaited, None  # A new rank may have counted otherwise.
        if self._groups is not None:
            self._groups.repair(job)
        reducer.comm = job.comm
        reducer.restart()
        for part in loop.state.parts:
            if isinstance(part, Shards):
                part.has_new_communicator = True
        reader = Reader(job)
        if reader.ranks and reader.header.call == loop.call:
            loop.state.restore(reader)
            loop.note_rolled_back(reader.header.step)
            if self._is_new and reader.header.end:
                loop.adopt_end(reader.header, caller)
        else:
            go_on_from_now(loop, reader, self._is_new, has_replayed)
        self._must_roll_back = self._is_new = False
        self._excuse(reductions=False)
        if job.comm.rank == 0:
            logger.warning("step %d goes on with %d ranks", loop.step, job.comm.size)
        return True
