"""Makes the ordinary ways of saving an optimizer keep all of its state.

int8's error feedback travels in each parameter's entry of the state, which is the one place that
every framework keeps. In version 2 of its format, that entry has a float32 tensor [rows, count]
under "error_feedback_v2_host{h}_of_{hosts}". error_feedback.py describes the rows.
"""

import contextlib
import functools
import logging
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import torch

from fusecomm.error_feedback import VERSION, LackingHostError, State, merged
from fusecomm.torch import _compat
from fusecomm.torch.backend.step_hooks import parameters_of
from fusecomm.torch.data_parallel.reducer import Reducer, reducers, reducers_of
from fusecomm.torch.data_parallel.sync import has_error_feedback

StateDict = dict[str, Any]
_KEY = re.compile(r"error_feedback_v(\d+)_host(\d+)_of_(\d+)$")
_is_suspended = False


def _feeding_back(optimizer: torch.optim.Optimizer) -> list[Reducer]:
    return [
        r for r in reducers_of(parameters_of(optimizer)) if has_error_feedback(r.buckets.options)
    ]


def _keys_by_name(
    optimizer: torch.optim.Optimizer, reducer: Reducer, saved: StateDict
) -> dict[str, Any]:
    keys = list(chain(*(group["params"] for group in saved["param_groups"])))
    listed, gradients = parameters_of(optimizer), reducer.buckets.gradients
    # As for the rest of a ShardedOptimizer's state, either side may leave out frozen parameters.
    ways = listed, [p for p in listed if p.requires_grad], list(reducer.module.parameters())
    parameters = next((each for each in ways if len(each) == len(keys)), [])
    return {gradients[p].name: k for p, k in zip(parameters, keys, strict=False) if p in gradients}


def _of_all_hosts(reducer: Reducer) -> State:
    """Collective. One tensor at a time, since a model's are large."""
    comm, own = reducer.comm, reducer.buckets.residuals()
    shapes = {
        h: {n: tuple(t.shape) for n, t in named.items()} for h, named in own["residuals"].items()
    }
    residuals = {}
    for rank, theirs in enumerate(comm.all_gather(shapes)):
        for host, named in theirs.items():
            fresh = (
                (n, torch.empty(s, dtype=torch.float32, device="cpu")) for n, s in named.items()
            )
            residuals[host] = own["residuals"][host] if rank == comm.rank else dict(fresh)
            comm.broadcast(list(residuals[host].values()), rank)
    return {**own, "residuals": residuals}


def with_error_feedback(
    optimizer: torch.optim.Optimizer, saved: StateDict, of_all_hosts: bool
) -> StateDict:
    """Collective if it is `of_all_hosts`. Otherwise a host's first rank adds that host's."""
    state = dict(saved["state"])
    for reducer in _feeding_back(optimizer):
        feedback = _of_all_hosts(reducer) if of_all_hosts else reducer.buckets.residuals()
        keys = _keys_by_name(optimizer, reducer, saved)
        # Optimizers take an entry for a sign that they have stepped the parameter.
        owing = {n for named in feedback["residuals"].values() for n in named if named[n].any()}
        for host, named in feedback["residuals"].items() if feedback["hosts"] > 1 else ():
            entry = f"error_feedback_v2_host{host}_of_{feedback['hosts']}"
            for name in keys.keys() & named.keys():
                if name in owing or state.get(keys[name]):
                    state[keys[name]] = state.get(keys[name], {}) | {entry: named[name]}
    return saved | {"state": state}


def without_error_feedback(saved: StateDict) -> StateDict:
    def rest_of(entries: Any) -> Any:
        if not isinstance(entries, dict):
            return entries
        return {name: each for name, each in entries.items() if not _KEY.match(str(name))}

    return saved | {"state": {key: rest_of(each) for key, each in saved["state"].items()}}


def load_error_feedback(optimizer: torch.optim.Optimizer, files: Sequence[StateDict]) -> bool:
    """For the optimizer's parameters. False, with no effect, if the files have none."""
    is_found = False
    for reducer in _feeding_back(optimizer):
        keys = _keys_by_name(optimizer, reducer, files[0])
        states: dict[int, State] = {}
        for name, key in keys.items():
            for entry, rows in chain(*(file["state"].get(key, {}).items() for file in files)):
                if found := _KEY.match(str(entry)):
                    version, host, hosts = map(int, found.groups())
                    if version > 2:
                        raise ValueError(
                            f"the error feedback has version {version}, from a later fusecomm"
                        )
                    state = {"version": VERSION, "hosts": hosts, "residuals": {host: {}}}
                    states.setdefault(host, state)["residuals"][host][name] = rows.cpu()
        if states:
            reducer.buckets.load_residuals([merged(list(states.values()))], only=keys.keys())
            is_found = True
    return is_found


@contextlib.contextmanager
def error_feedback_left_alone() -> Iterator[None]:
    """For copies of an optimizer's state within a job, where each host keeps what it owes."""
    global _is_suspended
    before, _is_suspended = _is_suspended, True
    try:
        yield
    finally:
        _is_suspended = before


def whole_state_dict(optimizer: Any) -> StateDict:
    """Collective. One from which every rank can resume."""
    if hasattr(optimizer, "whole_state_dict"):
        return optimizer.whole_state_dict()  # type: ignore[no-any-return]
    with error_feedback_left_alone():
        return with_error_feedback(optimizer, optimizer.state_dict(), of_all_hosts=True)


@contextlib.contextmanager
def consolidated(*optimizers: Any) -> Iterator[None]:
    """Collective. In here, state_dict() gives the whole state with no other rank's help."""
    with contextlib.ExitStack() as stack:
        for each in optimizers:
            while isinstance(getattr(each, "__dict__", {}).get("optimizer"), torch.optim.Optimizer):
                each = each.optimizer  # accelerate's wrapper.
            if isinstance(each, torch.optim.Optimizer) and (
                hasattr(each, "whole_state_dict") or _feeding_back(each)
            ):
                vars(each)["state_dict"] = whole_state_dict(each).copy
                stack.callback(vars(each).pop, "state_dict")
        yield


def _add_to_plain(optimizer: torch.optim.Optimizer, saved: StateDict) -> StateDict:
    return saved if _is_suspended else with_error_feedback(optimizer, saved, of_all_hosts=False)


def _take_from_plain(optimizer: torch.optim.Optimizer, saved: StateDict) -> StateDict:
    try:
        if not _is_suspended:
            load_error_feedback(optimizer, [saved])
    except LackingHostError as error:
        # One rank has saved it, and alone it cannot reach the other hosts.
        logging.getLogger("fusecomm").warning(
            "%s. This host keeps the error feedback that it has", error
        )
    return without_error_feedback(saved)


def _is_needed_here(key: str) -> bool | None:
    """None unless it is error feedback."""
    if (found := _KEY.search(key)) is None:
        return None
    _, host, hosts = map(int, found.groups())
    comms = (
        each.comm.native
        for each in reducers
        if each.buckets.sync and has_error_feedback(each.buckets.options)
    )
    return any(c.local_rank == 0 and (c.hosts != hosts or c.host == host) for c in comms)


@functools.cache
def keep_error_feedback() -> None:
    _compat.filter_optimizer_state(_add_to_plain, _take_from_plain)
    _compat.make_checkpoint_entries_optional(_is_needed_here)
    consolidate_for_frameworks()


@functools.cache
def consolidate_for_frameworks() -> None:
    _compat.around_the_trainers_saving(consolidated)
    _compat.around_full_state_dicts(consolidated)
