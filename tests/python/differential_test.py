"""Random programs give one process's result, or are refused before any weight changes.

PROGRAMS=2500 runs that many on each number of ranks; add -s for the count of each outcome.
"""

import collections
import multiprocessing
import os
import re
import traceback

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from programs import PROGRAMS
from torch.testing import assert_close

import fusecomm
from torch_ranks import Job


def weights_of(run):
    return [parameter.detach().clone() for parameter in run.parameters()]


def state_of(optimizer):
    state = optimizer.state_dict()["state"]
    return {number: entries for number, entries in state.items() if entries}


def outcome_of(program, rank, size):
    try:
        expected = [(run, weights_of(run)) for run in program.run(None, size)]
    except (RuntimeError, KeyError):
        return "wrong in one process"
    oracle, done, run = expected[-1][0], 0, None
    tolerance = {"rtol": 1e-5, "atol": 1e-6}
    try:
        for run in program.run(rank, size):  # noqa: B007
            done += 1
    except fusecomm.Error as error:
        assert "average_gradients()" in str(error), error
        # Of two optimizers, the first may have had nothing to object to.
        for actual, *allowed in zip(
            weights_of(run), expected[done - 1][1], expected[done][1], strict=True
        ):
            assert any(torch.allclose(actual, each, **tolerance) for each in allowed)
        return "refused: " + re.sub("'.*'", "...", str(error))[:70]
    assert_close(
        [run.seen, run.kept, weights_of(run)],
        [oracle.seen, oracle.kept, expected[-1][1]],
        **tolerance,
    )
    assert_close(
        list(map(state_of, run.optimizers)), list(map(state_of, oracle.optimizers)), **tolerance
    )
    return "equal"


class Ranks:
    """They live from one program to the next, unless one fails."""

    def __init__(self, size):
        self.size, self.pipes = size, None

    def _serve(self, pipes, rank, size):
        while (program := pipes[rank][1].recv()) is not None:
            try:
                pipes[rank][1].send(outcome_of(program, rank, size))
            except Exception:
                return pipes[rank][1].send("failed: " + traceback.format_exc())

    def run(self, program):
        if self.pipes is None:
            self.pipes = pipes = [multiprocessing.Pipe() for _ in range(self.size)]
            self.job = Job(self.size, lambda *place: self._serve(pipes, *place), timeout=10)
        for pipe, _ in self.pipes:
            pipe.send(program)
        outcomes = [pipe.recv() if pipe.poll(60) else "failed: no answer" for pipe, _ in self.pipes]
        if any(outcome.startswith("failed") for outcome in outcomes):
            self.stop()
            pytest.fail("\n".join(outcomes))
        assert len(set(outcomes)) == 1, outcomes
        return outcomes[0]

    def stop(self):
        if self.pipes is not None:
            self.job.kill()
        self.pipes = None


@pytest.mark.parametrize("size", [2, 3])
def test_programs_follow_one_process(size):
    ranks, outcomes = Ranks(size), collections.Counter()

    @settings(
        max_examples=int(os.environ.get("PROGRAMS", 100)),
        derandomize=True,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(PROGRAMS)
    def check(program):
        outcomes[ranks.run(program)] += 1

    try:
        check()
    finally:
        ranks.stop()
    print(outcomes)
    assert outcomes["equal"] > 0.8 * outcomes.total()
