"""Random programs give one process's result, or are refused before any weight changes.

PROGRAMS=2500 runs that many on each number of ranks; add -s for the count of each outcome.
"""

import collections
import multiprocessing
import os
import traceback

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from pipeline_programs import PIPELINES
from programs import PROGRAMS, Program
from torch.testing import assert_close

import fusecomm
from torch_ranks import Job


def weights_of(run):
    return [parameter.detach().clone() for parameter in run.parameters()]


def state_of(optimizer):
    """Without initial values, which an optimizer may make sooner or later."""
    state = optimizer.state_dict()["state"]
    return {
        number: entries for number, entries in state.items() if entries and entries.get("step", 1)
    }


def outcome_of(program, rank, size):
    try:
        expected = [(run, weights_of(run)) for run in program.run(None, size)]
    except (RuntimeError, KeyError, ZeroDivisionError):
        return "wrong in one process"
    oracle, done, run = expected[-1][0], 0, None
    tolerance = {"rtol": 1e-5, "atol": 1e-6}
    try:
        for run in program.run(rank, size):  # noqa: B007
            done += 1
    except fusecomm.Error as error:
        # Without a remedy, it must be another rank that refuses.
        is_left = not any(remedy in str(error) for remedy in ("average_gradients()", ".module"))
        # Of two optimizers, the first may have had nothing to object to.
        for number, actual in enumerate(now := weights_of(run) if run else ()):
            around = (weights for _, weights in expected[done - 1 : done + 1])
            allowed = (weights[number] for weights in around if len(weights) == len(now))
            assert any(torch.allclose(actual, each, **tolerance) for each in allowed)
        return "left" if is_left else "refused"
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

    def __init__(self, size, judge=outcome_of):
        self.size, self.judge, self.pipes = size, judge, None

    def _serve(self, pipes, rank, size):
        while (program := pipes[rank][1].recv()) is not None:
            try:
                pipes[rank][1].send(self.judge(program, rank, size))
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
        assert len(set(outcomes) - {"left"}) == 1, outcomes
        assert "left" not in outcomes or "refused" in outcomes, outcomes
        if "refused" in outcomes:
            self.stop()  # The process group may have failed with them.
        return max(outcomes)

    def stop(self):
        if self.pipes is not None:
            self.job.kill()
        self.pipes = None


def count_outcomes(ranks, programs):
    outcomes = collections.Counter()

    @settings(
        max_examples=int(os.environ.get("PROGRAMS", 100)),
        derandomize=True,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(programs)
    def check(program):
        outcomes[ranks.run(program)] += 1

    try:
        check()
    finally:
        ranks.stop()
    print(outcomes)
    return outcomes


def test_pipelines_follow_one_process():
    grids = {}
    ranks = Ranks(4, lambda program, *_: program.check(grids) or "equal")
    assert set(count_outcomes(ranks, PIPELINES)) == {"equal"}


@pytest.mark.parametrize("size", [2, 3])
def test_programs_follow_one_process(size):
    outcomes = count_outcomes(Ranks(size), PROGRAMS)
    assert outcomes["refused"] <= 0.07 * (outcomes["equal"] + outcomes["refused"])
    assert outcomes["wrong in one process"] <= 0.1 * outcomes.total()


@pytest.mark.parametrize("later", ["backward_through_module", "backward_of_penalty"])
def test_a_later_backward_pass_does_not_hide_an_edit(later):
    ranks = Ranks(2)
    actions = ["backward_without_sync", "clamp_gradients_through_data", later, later, later, "step"]
    try:
        assert ranks.run(Program((), 1000, [("SGD", None)], actions)) == "refused"
    finally:
        ranks.stop()


@pytest.mark.parametrize("before", [[], ["train"]])
def test_a_pass_on_one_rank_while_a_layer_is_unfrozen_is_refused_with_a_remedy(before):
    ranks = Ranks(2)
    actions = [*before, "toggle_freezing", "saliency_on_one_rank", "toggle_freezing"]
    try:
        assert ranks.run(Program(("frozen",), 1, [("Adam", None)], actions)) == "refused"
    finally:
        ranks.stop()
