"""restartable() and steps(): after a death, the user's function is called again."""

import functools
import gc
import math
import os
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, ParamSpec, TypeVar, overload

import torch
import torch.distributed as dist

from fusecomm import _C
from fusecomm.torch import _compat
from fusecomm.torch.backend import create_comm, extension, origin
from fusecomm.torch.backend.communicator import TensorCommunicator
from fusecomm.torch.backend.errors import Error, refusal
from fusecomm.torch.data_parallel import DataParallel
from fusecomm.torch.recovery import newcomer, process_groups
from fusecomm.torch.recovery.caller import Caller
from fusecomm.torch.recovery.calls import Stop
from fusecomm.torch.recovery.commits import Reader
from fusecomm.torch.recovery.job import Job, default_timeout, is_loss, logger
from fusecomm.torch.recovery.loop import Loop, NewRankError
from fusecomm.torch.recovery.parts import RandomGenerators
from fusecomm.torch.recovery.past_calls import PastCalls
from fusecomm.torch.recovery.store import LazyStore

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_calls: Counter[str] = Counter()
# PyTorch's groups hold only the C++ half of a store, and may outlive the run.
_stores: list[dist.Store] = []


def _destroy_process_groups() -> None:
    if dist.is_initialized():
        process_groups.abort_all()
        dist.destroy_process_group()
    _compat.forget_process_groups()
    _compat.forget_accelerators()


class Run:
    """One call of a restartable function, with all its attempts."""

    def __init__(self, name: str, min_ranks: int | None, wait_seconds: float) -> None:
        if min_ranks is not None and min_ranks < 1:
            raise ValueError(f"min_ranks is {min_ranks}; it must be at least 1")
        _calls[name] += 1
        self._plan = f"{name}, call {_calls[name]}"
        self._min_ranks, self._wait_seconds = min_ranks, wait_seconds
        self.job: Job | None = None  # From the first init_process_group() on.
        self.has_restarted = False
        self._loop: Loop | None = None
        self._past = PastCalls()
        self._next_step_alone: int | None = None
        self.must_roll_back = False
        self._outer_group: tuple[str, timedelta] | None = None  # If the caller has made one.

    # ---- The default process group. ----

    def _begin(self, comm: TensorCommunicator, timeout: float, is_new: bool) -> Job:
        origin.current = self.job = job = Job(comm, timeout, is_new)
        job.min_ranks, job.wait_seconds = self._min_ranks, self._wait_seconds
        job.listen(self._plan)
        return job

    def _known_place(self, *_: int) -> _compat.Place | None:
        if not self.has_restarted or self.job is None:
            return None
        return _stores[-1], self.job.comm.rank, self.job.comm.size

    def _on_default_group(self, place: _compat.Place, _: str, timeout: timedelta) -> _compat.Place:
        store, rank, size = place
        seconds = timeout.total_seconds()
        if self.job is None:
            _stores.append(store)
            own = create_comm(
                dist.PrefixStore("fusecomm-job", store), rank, size, seconds, None, _C.Sharp.OFF
            )
            self._begin(TensorCommunicator(own), seconds, is_new=False)
        else:
            self.job.timeout = seconds
        return self._known_place() or place

    def _start(self) -> None:
        if dist.is_initialized():
            world = TensorCommunicator.of()
            self._outer_group = (
                dist.get_backend(),
                timedelta(seconds=world.timeout or default_timeout()),
            )
        if newcomer.is_outside():
            _destroy_process_groups()
            extension.load().excuse(reductions=False, is_outside=False)
            native = newcomer.join(self._plan, default_timeout())
            self._begin(TensorCommunicator(native), default_timeout(), is_new=True)
        elif self._outer_group is not None:
            self._begin(world, self._outer_group[1].total_seconds(), is_new=False)

    def _restart(self, job: Job) -> None:
        self.has_restarted = True
        self.must_roll_back = job.snapshots.info(job.comm.native)[0] > 0
        self._past.survey(job)
        os.environ.update(RANK=str(job.comm.rank), WORLD_SIZE=str(job.comm.size))
        _stores[:] = [LazyStore(job)]
        if self._outer_group is not None:
            dist.init_process_group(self._outer_group[0], timeout=self._outer_group[1])

    # ---- Attempts. ----

    def call(self, function: Callable[[], _Result]) -> _Result:
        global current
        if current is not None:
            raise refusal("a restartable function cannot call another")
        self._start()
        undo = _compat.take_over_start_up(self._known_place, self._on_default_group)
        current = self
        gc.freeze()  # What the imports have made would slow every collection after a death.
        try:
            return self._attempts(function)
        finally:
            gc.unfreeze()
            undo()
            current = self._loop = None
            self._past.archive.close()
            if self.job is not None:
                self.job.stop_listening()
                self.job.snapshots = _C.Snapshots()
            # Later groups of this world still cannot count on the first store.
            origin.current = self.job if self.has_restarted and dist.is_initialized() else None

    def _attempts(self, function: Callable[[], _Result]) -> _Result:
        excepthook, generators = sys.excepthook, RandomGenerators(lambda: None)
        seed, at_first = torch.initial_seed(), generators.save()
        must_regroup = self.job is not None and self.job.full_size == 0
        own_error: BaseException | None = None
        result: Any = None
        while True:
            if must_regroup and self._regroup(own_error):
                break
            own_error = None
            try:
                if must_regroup and self.job is not None:
                    sys.excepthook = excepthook  # Each init_process_group() would add a prefix.
                    # So that it draws the same split of its data, as a new process does.
                    torch.manual_seed(seed)
                    generators.load(at_first)
                    self._restart(self.job)
                try:
                    result = function()
                except SystemExit as leaving:
                    if leaving.code:
                        raise
                    result = leaving
                self._finish()
                break
            except (Exception, SystemExit) as error:
                if self.job is None:
                    raise
                own_error = None if is_loss(error) else error
                cause = f"{type(error).__name__}: {error}"
                self.job.abort(cause, is_failure=not isinstance(error, NewRankError))
                traceback.clear_frames(error.__traceback__)
            must_regroup = True
        if isinstance(result, SystemExit):
            raise result
        return result  # type: ignore[no-any-return]

    def _finish(self) -> None:
        """A rank that left at once would be missing if another died before it had finished."""
        if self.must_roll_back and self._loop is not None:  # It has skipped steps.
            raise refusal(
                "after the restart the function has ended without coming to the call of steps() "
                "that the job was in"
            )
        if (job := self.job) is not None:
            job.comm.maximum([0], "the end of a restartable function", math.inf)
            job.has_finished = True
            job.comm.maximum([0], "leaving", job.timeout)

    def _regroup(self, own_error: BaseException | None) -> bool:
        """Whether it turns out that all ranks had finished."""
        job, self._loop = self.job, None
        assert job is not None
        _destroy_process_groups()
        gc.collect()  # The old model's memory goes before the new one's comes.
        try:
            job.regroup(
                None if own_error is None else "".join(traceback.format_exception(own_error))
            )
            return job.has_finished
        except Error:
            if own_error is None:
                raise
        raise own_error

    # ---- Steps. ----

    @property
    def loop(self) -> Loop:
        assert self.job is not None
        self._loop = self._loop or Loop(self.job, self._past)
        return self._loop

    def read_commit(self) -> Reader | None:
        """Collective. None unless this attempt is yet to roll back."""
        return Reader(self.loop.job) if self.must_roll_back else None

    def note_rolled_back(self, step: int) -> None:
        self.must_roll_back = False
        if self.loop.job.comm.rank == 0:
            logger.warning("step %d goes on with %d ranks", step, self.loop.job.comm.size)

    def roll_back(self, reader: Reader) -> bool:
        """Collective, in the call of the last commit or a later one. False if the script has
        resumed by itself, from a checkpoint that is no older."""
        loop, (call, step, end) = self.loop, reader.header
        had_stopped = end is not None and end.has_stopped and call.stop is None
        is_outdated = loop.step >= step and (
            loop.call.goes_beyond(call)
            or (had_stopped and loop.step > call.start and not loop.is_done())
        )
        loop.state.restore(reader, lambda _: not is_outdated)
        if is_outdated:
            loop.call = loop.call._replace(serial=max(loop.call.serial, call.serial + 1))
        else:
            loop.call = loop.call._replace(serial=call.serial, start=call.start)
            loop.note_rolled_back(step)
        loop.forget_end()
        self.note_rolled_back(loop.step)
        return not is_outdated

    def _resume(self, reader: Reader, caller: Caller) -> bool:
        """Collective. Whether the job has steps left to take in this call."""
        loop, header = self.loop, reader.header
        if (serial := self._past.serial_of(loop.call, header.call)) is not None:
            loop.replay(self._past.archive.open(loop.job, serial)[0], caller)
            return False
        if not self.roll_back(reader) or header.end is None:
            return True
        loop.adopt_end(header, caller)
        loop.stage_end(caller, header.end.has_stopped)
        return False

    def steps(
        self, stop: Stop, objects: tuple[Any, ...], start: int, commit_every: int | None
    ) -> Iterator[tuple[int, int, int]]:
        loop, caller = self.loop, Caller()
        loop.enter(stop, start, commit_every)
        loop.state.register(objects)
        loop.state.check_schedulers()
        if (reader := self.read_commit()) is not None and not self._resume(reader, caller):
            return
        loop.keep_end()
        with loop.state.watch_optimizers():
            while not loop.is_done():
                loop.check()
                loop.step += 1
                try:
                    yield loop.step - 1, loop.job.comm.rank, loop.job.comm.size
                except GeneratorExit:
                    if caller.is_leaving_loop():
                        loop.note_left(caller)
                    raise
        loop.stage_end(caller)
        if callable(stop):  # Nothing else would tell this call from the next, after a resume.
            loop.commit_end()

    def steps_alone(self, stop: Stop, start: int) -> Iterator[tuple[int, int, int]]:
        """For a script that makes no process group unless a launcher has started it."""
        step = start if self._next_step_alone is None else self._next_step_alone
        while not (stop() if callable(stop) else step >= stop):
            self._next_step_alone = step + 1
            yield step, 0, 1
            step += 1


current: Run | None = None


@overload
def restartable(function: Callable[_Parameters, _Result], /) -> Callable[_Parameters, _Result]: ...


@overload
def restartable(
    *, min_ranks: int | None = None, wait_seconds: float = 0
) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]: ...


def restartable(
    function: Any = None, /, *, min_ranks: int | None = None, wait_seconds: float = 0
) -> Any:
    """Decorates a function that calls init_process_group() and trains, in a loop over steps().

    When a rank dies or a new one comes, the function is called again, in the same process.

    Args:
        function: The function. Leave it out to give options, as in `@restartable(min_ranks=4)`.
        min_ranks: With at least so many ranks left, the job goes on without waiting for a
            replacement. By default it waits for one, up to the timeout, unless it knows that none
            can come.
        wait_seconds: A rank that is silent, but not known to be dead, is left out this long after
            the timeout. By default, the others wait for the length of the timeout again.
    """
    if function is None:
        return functools.partial(restartable, min_ranks=min_ranks, wait_seconds=wait_seconds)

    @functools.wraps(function)
    def run(*arguments: Any, **keywords: Any) -> Any:
        name = getattr(function, "__qualname__", "a function")
        return Run(name, min_ranks, wait_seconds).call(lambda: function(*arguments, **keywords))

    return run


def steps(
    stop: Stop, *objects: Any, start: int = 0, commit_every: int | None = None
) -> Iterator[tuple[int, int, int]]:
    """Counts the steps of a restartable function, and keeps copies of its state. Collective.

    Such a copy, in the ranks' memory, is a commit. After a restart, this puts `objects` back as
    they were at the last commit, and goes on from there. A call that had ended before the restart
    gives no steps, and leaves `objects` as they were at its end.

    Args:
        stop: The step to stop before, or a function that says whether to stop.
        *objects: Everything that training changes: models, optimizers, a Pipeline, and anything
            else with state_dict() and load_state_dict().
        start: The number of the first step. A later call goes on counting.
        commit_every: The steps between two commits. By default it is chosen so that commits take
            about 2% of the time.

    Yields:
        The step's number, this process's rank, and the number of ranks.
    """
    if current is not None and current.job is None:
        return current.steps_alone(stop, start)
    if current is not None:
        return current.steps(stop, objects, start, commit_every)
    for each in objects:
        if isinstance(each, DataParallel) and each.reducer.recovery.survives:
            return each.steps(stop, *objects, start=start, commit_every=commit_every)
    raise refusal("steps() works only inside a function with @fusecomm.torch.restartable")
