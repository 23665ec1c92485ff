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
from ctypes import byref, c_int, c_void_p
from typing import TYPE_CHECKING, Any

import torch

from fusecomm import _abi, _binding, _log
from fusecomm.torch import _gpu, _handover
from fusecomm.torch._errors import Error, refusal
from fusecomm.torch.communicator import Communicator

if TYPE_CHECKING:
    from fusecomm.torch._reducer import Reducer

_LOSSES = ("peer lost", "timeout", "aborted")
_MOST_FUTILE = 5
_EXIT_TOO_LATE = 75  # By which `fusecomm run` knows that the job is over.
_logger = logging.getLogger("fusecomm")


def is_joiner() -> bool:
    return bool(os.environ.get("FUSECOMM_JOIN"))


def isolate_joiner() -> None:
    """The job's store may have died with rank 0, so init_process_group() gets a world of one."""
    os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)


class Survival:
    def __init__(self, reducer: "Reducer", options: object, is_world: bool) -> None:
        self._reducer: Reducer = weakref.proxy(reducer)
        self._timeout = reducer.comm._timeout or float(os.environ.get("FUSECOMM_TIMEOUT") or 1800)
        layout = [
            (n, t.shape, t.dtype)
            for n, t in reducer.module.state_dict().items()
            if torch.is_tensor(t)
        ]
        self._plan = layout, options
        self._is_world = is_world
        self._listener: _abi.Handle | None = None
        self.step: int | None = None  # The next; None until it has the job's state.
        self.registered: Sequence[Any] | None = None  # While the loop runs.
        self.is_dropped = False
        self.is_broken = False  # Until the ranks have met again.
        self._has_failed = False  # Its communicator has, and is yet to be replaced.
        self._has_copied_state = False
        self._wait_seconds = 0.0
        self._futile, self._cause = 0, "see the log"  # Failures in a row, and the last here.

    @property
    def is_outside(self) -> bool:
        """Whether this process has yet to join, and to get the job's state."""
        return is_joiner() and self.step is None

    def _listen(self, terms: _binding.JoinOptions) -> None:
        if not self._is_world or not os.environ.get("FUSECOMM_SECRET"):
            return
        try:
            self._listener = _abi.Handle("listener", _abi.get("listener_create", byref(terms)))
        except _abi.Error as error:
            _logger.warning("no process can join through this rank: %s", error)

    # ---- During a step. ----

    def run(self, work: Callable[[], object]) -> None:
        """Work with other ranks, whose loss only marks the step."""
        try:
            if not self.is_broken:
                work()
        except _abi.Error as error:
            self._note(error)

    def _note(self, error: _abi.Error) -> None:
        if error.status not in _LOSSES or self.registered is None:
            raise error
        self.is_broken, self._has_failed, self._cause = True, True, str(error)
        _abi.api.fusecomm_comm_abort(self._reducer.comm, str(error).encode())

    def attempt(self, work: Callable[[], object]) -> None:
        """Collective. The step is dropped unless all ranks get through `work`."""
        if self.registered is None:
            return self.run(work)
        self.run(work)
        self.run(self._check)
        if self.is_broken and not self._has_failed or not self._agree():
            self.is_dropped = True
            self._reducer.drop_step()

    def check_gpu(self) -> None:
        device = self._reducer.comm._device
        if device is not None and _gpu.location(device):
            _gpu.runtime.current_stream(device).synchronize()
            _abi.call("gpu_check", device.index, None)

    def _check(self) -> None:
        self.check_gpu()
        if self._has_copied_state:
            optimizers = _handover.optimizers_among(self.registered or ())
            rates = [float(g.get("lr") or 0) for each in optimizers for g in each.param_groups]
            own = zlib.crc32(repr(rates).encode())
            most, least = self._reducer.comm._maximum([own, -own], "the learning rates")
            if most != -least:
                raise refusal("the ranks' learning rates differ; give steps() the scheduler too")

    def _agree(self) -> bool:
        yes = c_int(not self.is_broken)
        before = self._reducer.comm
        self._adopt(_abi.get("comm_agree", before, byref(yes), self._wait_seconds))
        self._futile = 0 if yes or self._reducer.comm.size < before.size else self._futile + 1
        if self._futile > _MOST_FUTILE:
            raise Error(f"it fails again and again, with no rank lost: {self._cause}", "futile")
        return bool(yes)

    def _adopt(self, pointer: c_void_p) -> None:
        if pointer:
            comm = Communicator(pointer, _abi.Handle("comm", pointer))
            comm._device = self._reducer.comm._device
            self._reducer._comm, self.is_broken, self._has_failed = comm, True, False

    # ---- Between steps. ----

    def steps(
        self, start: int, stop: int, registered: Sequence[Any], min_ranks: int, wait_seconds: float
    ) -> Iterator[tuple[int, int, int]]:
        _handover.check(self._reducer.module, registered)
        self._wait_seconds, self.registered = wait_seconds, registered
        try:
            if self.step is None:
                plan = self._plan, list(map(_handover.describe, registered))
                terms = _binding.JoinOptions(plan=repr(plan).encode())
                if self.is_outside:
                    self._join(terms)
                else:
                    self.step = start
                self._listen(terms)
            while (step := self._meet(min_ranks)) < stop:
                buffers = [(each, each.clone()) for each in self._reducer.module.buffers()]
                self.step, self.is_dropped = step + 1, False
                yield step, self._reducer.comm.rank, self._reducer.comm.size
                for buffer, before in buffers if self.is_dropped else ():
                    buffer.data.copy_(before)
        finally:
            self.registered, self.is_dropped = None, False

    def _join(self, terms: _binding.JoinOptions) -> None:
        device = self._reducer.buckets.device()
        gpu = device.index + 1 if _gpu.location(device) else 0
        options = _binding.CommOptions(timeout_seconds=self._timeout, gpu=gpu, **_log.options())
        try:
            self._adopt(_abi.get("comm_join", byref(terms), byref(options)))
        except _abi.Error as error:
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
                self._adopt(_abi.get("comm_grow", comm, self._listener, self._wait_seconds))
            except _abi.Error as error:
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
        reducer.drop_gradients()
        if steps.count(latest) < len(steps):
            self._has_copied_state = True
            _handover.copy_state(reducer, registered, source, wanted=self.step != latest)
            self.step = latest
        reducer.restart(source)
        for optimizer in _handover.optimizers_among(registered):
            getattr(optimizer, "_reshard", lambda: None)()
        self.check_gpu()
        _logger.warning("step %d goes on with %d ranks", latest, len(steps))
