"""Training through the loss of ranks, and taking in new ones.

All that may change weights follows an agreement, so the survivors apply a step or drop it alike.
After a loss the rest of that step needs no other rank, and they meet again before the next.
"""

import logging
import os
import time
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from fusecomm import _C, _log
from fusecomm.torch.backend import gpu
from fusecomm.torch.backend.communicator import TensorCommunicator
from fusecomm.torch.backend.errors import Error, refusal
from fusecomm.torch.data_parallel import DataParallel
from fusecomm.torch.data_parallel.recovery import Recovery
from fusecomm.torch.data_parallel.reducer import Reducer
from fusecomm.torch.optim.sharded_optimizer import ShardedOptimizer
from fusecomm.torch.recovery import handover
from fusecomm.torch.recovery.newcomer import is_newcomer
from fusecomm.torch.recovery.resharding import Resharder

_LOSSES = ("peer lost", "timeout", "aborted")
_MOST_RETRIES = 5
_EXIT_TOO_LATE = 75  # By which `fusecomm run` knows that the job is over.
_logger = logging.getLogger("fusecomm")


class Survival(Recovery):
    survives = True

    def __init__(self, model: DataParallel) -> None:
        reducer = model.reducer
        if reducer.replicated.local_parameters():
            raise refusal(
                "survive=True cannot keep ignored parameters, which would die with their rank"
            )
        self._reducer: Reducer = weakref.proxy(reducer)
        self._timeout = reducer.comm.timeout or float(os.environ.get("FUSECOMM_TIMEOUT") or 1800)
        layout = [
            (n, t.shape, t.dtype)
            for n, t in reducer.module.state_dict().items()
            if torch.is_tensor(t)
        ]
        self._plan = (
            layout,
            reducer.buckets.options,
            reducer.buckets.tunes,
            reducer.replicated.has_buffers,
        )
        self._is_world = model.process_group is dist.group.WORLD
        self._resharders: dict[ShardedOptimizer, Resharder] = {}
        self._listener: _C.Listener | None = None
        self.step: int | None = None  # The next; None until it has the job's state.
        self.registered: Sequence[Any] | None = None  # While the loop runs.
        self.is_broken = False  # Until the ranks have met again.
        self._has_failed = False  # Its communicator has, and is yet to be replaced.
        self._has_copied_state = False
        self._wait_seconds = 0.0
        self._retries, self._cause = 0, "see the log"  # Failures in a row, and the last here.

    @property
    def is_outside(self) -> bool:
        """Whether this process has yet to join, and to get the job's state."""
        return is_newcomer() and self.step is None

    def _listen(self, plan: str) -> None:
        if not self._is_world or not os.environ.get("FUSECOMM_SECRET"):
            return
        try:
            self._listener = _C.Listener(plan)
        except Error as error:
            _logger.warning("no process can join through this rank: %s", error)

    # ---- During a step. ----

    def run(self, work: Callable[[], object], *, decides_step: bool = False) -> None:
        self._try(work)
        if not decides_step or self.registered is None:
            return
        self._try(self._check)
        if self.is_broken and not self._has_failed or not self._agree():
            self.is_step_dropped = True
            self._reducer.drop_step()

    def gather(self, work: Callable[[], object], shards: Sequence[torch.Tensor]) -> bool:
        # On a GPU, a gathering that fails may spoil even the shard that this rank has sent.
        copies = [(each, each.clone()) for each in shards if not each.is_cpu]
        self._try(work)
        self._try(self._check_gpu)
        for shard, copy in copies if self.is_broken else ():
            shard.copy_(copy)
        return not self.is_broken

    def check_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        inner = (each.partition.inner for each in self._resharders)
        if self.registered is not None and optimizer not in (*self.registered, *inner):
            raise refusal("give steps() every optimizer, or a new rank would lack its state")

    def _try(self, work: Callable[[], object]) -> None:
        """Work with other ranks, whose loss only marks the step."""
        try:
            if not self.is_broken:
                work()
        except Error as error:
            self._note(error)

    def _note(self, error: Error) -> None:
        if error.status not in _LOSSES or self.registered is None:
            raise error
        self.is_broken, self._has_failed, self._cause = True, True, str(error)
        self._reducer.comm.native.abort(str(error))

    def _check_gpu(self) -> None:
        gpu.check(self._reducer.comm.device)

    def _check(self) -> None:
        self._check_gpu()
        if self._has_copied_state:
            optimizers = handover.optimizers_among(self.registered or ())
            rates = [float(g.get("lr") or 0) for each in optimizers for g in each.param_groups]
            own = zlib.crc32(repr(rates).encode())
            most, least = self._reducer.comm.maximum([own, -own], "the learning rates")
            if most != -least:
                raise refusal("the ranks' learning rates differ; give steps() the scheduler too")

    def _agree(self) -> bool:
        before = self._reducer.comm
        yes, successor = before.native.agree(not self.is_broken, self._wait_seconds)
        self._adopt(successor)
        self._retries = 0 if yes or self._reducer.comm.size < before.size else self._retries + 1
        if self._retries > _MOST_RETRIES:
            raise Error(f"it fails again and again, with no rank lost: {self._cause}", "futile")
        return yes

    def _adopt(self, successor: _C.Comm | None) -> None:
        if successor is not None:
            self._reducer.comm = TensorCommunicator(successor, self._reducer.comm.device)
            self.is_broken, self._has_failed = True, False

    # ---- Between steps. ----

    def steps(
        self, start: int, stop: int, registered: Sequence[Any], min_ranks: int, wait_seconds: float
    ) -> Iterator[tuple[int, int, int]]:
        handover.check(self._reducer.module, registered)
        self._wait_seconds, self.registered = wait_seconds, registered
        self._resharders = {
            each: Resharder(each.partition, has_shards=not self.is_outside)
            for each in registered
            if isinstance(each, ShardedOptimizer)
        }
        try:
            if self.step is None:
                plan = repr((self._plan, list(map(handover.describe, registered))))
                if self.is_outside:
                    self._join(plan)
                else:
                    self.step = start
                self._listen(plan)
            while (step := self._meet(min_ranks)) < stop:
                buffers = [
                    (module, name, each, each.clone())
                    for module in self._reducer.module.modules()
                    for name, each in module.named_buffers(recurse=False)
                ]
                self.step, self.is_step_dropped = step + 1, False
                yield step, self._reducer.comm.rank, self._reducer.comm.size
                for module, name, buffer, before in buffers if self.is_step_dropped else ():
                    setattr(module, name, buffer)  # The step may have put another in its place.
                    buffer.data.copy_(before)
        finally:
            self.registered, self.is_step_dropped, self._resharders = None, False, {}

    def _join(self, plan: str) -> None:
        ordinal = gpu.ordinal_of(self._reducer.buckets.device())
        try:
            self._adopt(_C.Comm.join(plan, self._timeout, _log.descriptor(), ordinal))
        except Error as error:
            if error.status != "peer lost":
                raise
            _logger.error("%s", error)
            raise SystemExit(_EXIT_TOO_LATE) from None

    def _meet(self, min_ranks: int) -> int:
        """Returns the next step, once all have the same state and nobody waits to join."""
        deadline = time.monotonic() + self._timeout
        while True:
            if self._has_failed:
                self._agree()
            try:
                if self.is_broken:
                    self._restore()
                comm = self._reducer.comm
                self._adopt(comm.native.grow(self._listener, self._wait_seconds))
            except Error as error:
                self._note(error)
            if self.is_broken:
                continue
            if comm.size >= min_ranks and self.step is not None:
                return self.step
            if time.monotonic() > deadline:
                raise Error(f"{comm.size} ranks are left, and min_ranks is {min_ranks}", "too few")
            time.sleep(0.05)

    def _restore(self) -> None:
        reducer, registered = self._reducer, self.registered or ()
        steps = reducer.comm.all_gather(self.step)
        if steps.count(None) == len(steps):
            raise refusal("every rank that had the model has died; restart from a checkpoint")
        latest = max(step for step in steps if step is not None)
        source, self.is_broken = steps.index(latest), False
        reducer.module.zero_grad()
        reducer.drop_step()
        if steps.count(latest) < len(steps):
            self._has_copied_state = True
            handover.copy_state(reducer, registered, source, self.step != latest, self.step is None)
            self.step = latest
        reducer.restart()
        copies = [each.clone() for each in reducer.replicated.buffers()]  # A death may tear them.
        reducer.comm.broadcast(copies, source)
        self._check_gpu()
        for buffer, copy in zip(reducer.replicated.buffers(), copies, strict=True):
            buffer.data.copy_(copy)
        for resharder in self._resharders.values():
            resharder.reshard(reducer.comm)
        self._check_gpu()
        _logger.warning("step %d goes on with %d ranks", latest, len(steps))
