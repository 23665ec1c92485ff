"""Lets the programs of a suite take turns, for as long as a budget of time allows.

All the programs stay alive, so that they can make the same call within a moment of each other.
"""

import contextlib
import random
import sys
import time
from dataclasses import dataclass
from typing import Any

from measure.processes import Running
from measure.suites import Suite
from samples import Programs, barrier_for, hopeless, missing, usual_barrier

MOST_ROUNDS = 25
# A process can be lucky or not in where its pages lie, so none gives all the samples of a long run.
SECONDS_BETWEEN_RESTARTS = 30


@dataclass
class _Comparison:
    rows: list[int]
    rounds: int = 0
    seconds: float = 0  # Of its latest round.

    def priority(self) -> float:
        """Least first. Quick calls get more rounds than slow ones."""
        return float(self.rounds * self.seconds**0.3)


def _comparisons(suite: Suite) -> list[_Comparison]:
    rows: dict[object, list[int]] = {}
    for index, row in enumerate(suite.rows):
        rows.setdefault(row.group if suite.compares_rows else index, []).append(index)
    return [_Comparison(each) for each in rows.values()]


class _Turns(contextlib.ExitStack):
    def __init__(self, suite: Suite) -> None:
        super().__init__()
        self.programs: Programs = {
            each.contestant.name: {"role": each.role, "samples": [[] for _ in suite.rows]}
            for each in suite.programs
        }
        self._suite, self._shuffler, self._barrier = suite, random.Random(0), 0.0
        self._running: dict[str, Running] = {}
        self._started = time.monotonic()

    def take_round(self, comparison: _Comparison) -> None:
        if time.monotonic() > self._started + SECONDS_BETWEEN_RESTARTS:
            self.close()
            self._running, self._started = {}, time.monotonic()
        start = time.monotonic()
        left_out = {row: hopeless(self.programs, row, self._barrier) for row in comparison.rows}
        turns = [(row, each) for row in comparison.rows for each in self._suite.programs]
        for row, program in self._shuffler.sample(turns, len(turns)):
            name, case = program.contestant.name, self._suite.rows[row].case
            if name in left_out[row]:
                continue
            if sys.stderr.isatty():
                print(f"\r\033[K{case.name}: {name}", end="\r", file=sys.stderr)
            if name not in self._running:
                self._running[name] = self.enter_context(Running(program.contestant))
            sample = self._running[name].time(str(program.adapt(case)))
            self.programs[name]["samples"][row].append(sample)
            self._barrier = sample[-1] if sample[1:] else self._barrier
        comparison.rounds += 1
        comparison.seconds = time.monotonic() - start

    def is_complete(self, comparison: _Comparison) -> bool:
        barrier = barrier_for(self.programs, comparison.rows, usual_barrier(self.programs))
        return missing(self.programs, comparison.rows, barrier) == 0


def measure(suite: Suite, seconds: float, most_rounds: int = MOST_ROUNDS) -> dict[str, Any]:
    """Takes at least one round of every row. Returns the data that results.py describes."""
    deadline, comparisons = time.monotonic() + seconds, _comparisons(suite)
    with _Turns(suite) as turns:
        while due := [
            each
            for each in comparisons
            if each.rounds == 0
            or (each.rounds < most_rounds and time.monotonic() + each.seconds < deadline)
        ]:
            turns.take_round(min(due, key=_Comparison.priority))
        for each in 2 * comparisons:  # The cores may have moved in the middle of every round.
            if time.monotonic() < deadline + seconds / 10 and not turns.is_complete(each):
                turns.take_round(each)
    rows = [
        {"group": row.group, "label": row.label, "bytes": sum(row.case.sizes)} for row in suite.rows
    ]
    return {"rows": rows, "programs": turns.programs}
