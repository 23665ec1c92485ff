"""Which samples of single calls can be compared.

A virtual machine's cores move between chips every few seconds, which changes every time
severalfold. The time of a bare barrier shows how they lie.
"""

import math
from collections.abc import Iterable
from statistics import median, median_low
from typing import Any

from results import PEER, Sample

Programs = dict[str, Any]  # As in results.py.


def barriers(programs: Programs, rows: Iterable[int] | None = None) -> list[float]:
    return [
        barrier
        for program in programs.values()
        for row in rows or range(len(program["samples"]))
        for sample in program["samples"][row]
        for barrier in sample[1:]
    ]


def usual_barrier(programs: Programs) -> float:
    return median_low(barriers(programs) or [0.0])


def comparable(samples: list[Sample], barrier: float) -> list[float]:
    """The times that were taken while a bare barrier took about `barrier`."""
    return [
        sample[0]
        for sample in samples
        if all(barrier / 1.7 < each < barrier * 1.7 for each in sample[1:])
    ]


def _peers_behind(programs: Programs, row: int, barrier: float) -> dict[str, tuple[float, int]]:
    """Each peer's best time over the best peer's median, and its number of samples."""
    times = {
        name: taken
        for name, program in programs.items()
        if program["role"] == PEER and (taken := comparable(program["samples"][row], barrier))
    }
    best = min(map(median, times.values()), default=0)
    return {name: (min(each) / best, len(each)) for name, each in times.items()}


def _placements(programs: Programs, rows: list[int]) -> list[float]:
    """Barrier times that stand for all those of these rows."""
    return list({round(math.log(each, 1.2)): each for each in barriers(programs, rows)}.values())


def hopeless(programs: Programs, row: int, barrier: float) -> set[str]:
    """The peers that cannot be the best for this row while the cores lie so."""
    here = {
        name
        for name, (factor, samples) in _peers_behind(programs, row, barrier).items()
        if factor > (1.5 if samples < 2 else 1.15)
    }
    return here | {
        name
        for other in _placements(programs, [row])
        for name, (factor, _) in _peers_behind(programs, row, other).items()
        if factor > 3
    }


def missing(programs: Programs, rows: list[int], barrier: float) -> int:
    """How many times a comparison of these rows lacks while the cores lie so."""
    return sum(
        not comparable(programs[name]["samples"][row], barrier)
        for row in rows
        for name in programs.keys() - hopeless(programs, row, barrier)
    )


def barrier_for(programs: Programs, rows: list[int], usual: float) -> float:
    """The usual one, unless these rows were timed more fully with another."""
    if missing(programs, rows, usual) == 0:
        return usual
    return min([usual, *_placements(programs, rows)], key=lambda b: missing(programs, rows, b))
