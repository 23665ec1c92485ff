"""The tables of single calls."""

from collections import defaultdict
from functools import partial
from statistics import geometric_mean, median
from typing import Any

from render.markdown import cell, number, ratio, table, text
from results import CONTROL, LIMIT, OURS, PEER
from samples import barrier_for, barriers, comparable, usual_barrier


class Calls:
    """A table's data, reduced to the samples that can be compared."""

    def __init__(self, data: dict[str, Any], compares_rows: bool = False) -> None:
        self._programs = data["programs"]
        self.barrier = usual_barrier(self._programs)
        self.rows = range(len(data["rows"]))
        self.labels = [text(row["label"]) for row in data["rows"]]
        self.bytes: list[int] = [row["bytes"] for row in data["rows"]]
        self.groups: dict[str, list[int]] = defaultdict(list)
        for index, row in enumerate(data["rows"]):
            self.groups[text(row["group"])].append(index)
        self.titles = {
            row: f"{group}, {self.labels[row]}" if group else self.labels[row]
            for group, rows in self.groups.items()
            for row in rows
        }
        self.own = self.names(OURS)[0]
        self._barriers: dict[int, float] = {}
        for rows in self.groups.values() if compares_rows else ([row] for row in self.rows):
            self._barriers |= dict.fromkeys(rows, barrier_for(self._programs, rows, self.barrier))

    def names(self, *roles: str) -> list[str]:
        return [
            name for role in roles for name, each in self._programs.items() if each["role"] == role
        ]

    def usual_times(self, name: str, row: int) -> list[float]:
        return comparable(self._programs[name]["samples"][row], self._barriers[row])

    def times(self, name: str, row: int) -> list[float]:
        samples = self._programs[name]["samples"][row]
        return self.usual_times(name, row) or [sample[0] for sample in samples]

    def time(self, name: str, row: int) -> float:
        return median(self.times(name, row))

    def mark(self, row: int, *names: str) -> str:
        if not all(self.usual_times(name, row) for name in names):
            return "‡"
        return "" if self._barriers[row] == self.barrier else "†"

    def cell(self, name: str, row: int) -> str:
        return cell(self.times(name, row)) + self.mark(row, name)

    def best(self, role: str, row: int) -> str:
        names = self.names(role)
        usual = [name for name in names if self.usual_times(name, row)]
        return min(usual or names, key=lambda name: self.time(name, row))

    def speedup(self, name: str, row: int) -> float:
        return self.time(self.best(PEER, row), row) / self.time(name, row)

    def limit(self, row: int) -> float:
        return self.speedup(self.best(LIMIT, row), row)

    def with_notes(self, body: str, *sentences: str) -> str:
        (control,) = self.names(CONTROL)
        noise = [self.time(control, row) / self.time(self.own, row) for row in self.rows]
        notes = [*sentences, f"The control ranges from {min(noise):.2f}x to {max(noise):.2f}x."]
        if self.barrier:
            notes.append(f"A bare barrier took {self.barrier:.2f} µs.")
        if "†" in body:
            notes.append("† marks calls that were all timed while the cores lay otherwise.")
        if "‡" in body:
            notes.append("‡ marks a time that cannot be compared with the others for its call.")
        return f"{body}\n\n{' '.join(notes)}"

    def overall(self) -> str:
        speedups = {row: self.speedup(self.own, row) for row in self.rows}
        worst = min(speedups, key=speedups.__getitem__)
        return (
            f"The geometric mean is {ratio(geometric_mean(speedups.values()))}, and the worst "
            f"case is {ratio(speedups[worst])} ({self.titles[worst]})."
        )


def every_program(data: dict[str, Any]) -> str:
    calls = Calls(data)
    names = calls.names(PEER, LIMIT, OURS, CONTROL)
    lines = ([calls.titles[row], *(calls.cell(name, row) for name in names)] for row in calls.rows)
    return calls.with_notes(table(["µs", *map(text, names)], lines))


def by_size(data: dict[str, Any], every_limit: bool = False) -> str:
    """A table for each group, with the best peer, the limit and ours."""
    calls = Calls(data)
    ours, peers, limits = (calls.names(role) for role in (OURS, PEER, LIMIT))
    if not peers:
        return every_program(data)
    header = [text(peers[0]) if len(peers) == 1 else "Best peer"]
    header += map(text, (limits if every_limit else limits[:1]) + ours)
    tables = []
    for group, rows in calls.groups.items():
        lines, speedups = [], []
        for row in rows:
            peer = calls.best(PEER, row)
            shown = limits if every_limit or not limits else [calls.best(LIMIT, row)]
            speedups.append([calls.speedup(name, row) for name in shown + ours])
            cells = [calls.cell(peer, row) + (f" ({text(peer)})" if len(peers) > 1 else "")]
            cells += [
                f"{ratio(each) if name in ours else f'{each:.2f}x'} ({calls.cell(name, row)})"
                for name, each in zip(shown + ours, speedups[-1], strict=True)
            ]
            lines.append([calls.labels[row], *cells])
        if len(rows) > 3:
            means = [geometric_mean(column) for column in zip(*speedups, strict=True)]
            cells = [f"{each:.2f}x" for each in means[: -len(ours)]]
            lines.append(["Geometric mean", "", *cells, *map(ratio, means[-len(ours) :])])
        tables.append(table([f"{group}, µs" if group else "µs", *header], lines))
    overall = [calls.overall()] if len(calls.groups) > 1 else []
    return calls.with_notes("\n\n".join(tables), *overall)


def by_collective(data: dict[str, Any]) -> str:
    """Speed-ups, with a line for each collective and a column for each size."""
    calls = Calls(data)
    if not calls.names(PEER):
        return every_program(data)
    has_limit = bool(calls.names(LIMIT))

    def entry(rows: list[int]) -> str:
        own = ratio(geometric_mean(calls.speedup(calls.own, row) for row in rows))
        own += max(calls.mark(row, calls.own, calls.best(PEER, row)) for row in rows)
        return f"{own} ({geometric_mean(map(calls.limit, rows)):.2f}x)" if has_limit else own

    sizes = list(dict.fromkeys(calls.labels[row] for row in calls.rows if calls.bytes[row]))
    lines = []
    for name, rows in calls.groups.items():
        cells = {calls.labels[row]: entry([row]) for row in rows}
        lines.append([name, *(cells.get(size, "") for size in sizes), entry(rows)])
    columns = ([row for row in calls.rows if calls.labels[row] == size] for size in sizes)
    lines.append(["Geometric mean", *map(entry, columns)])
    header = ["Speed-up (the bare loop's)" if has_limit else "Speed-up", *sizes, "Geometric mean"]
    return calls.with_notes(table(header, lines), calls.overall())


def offsets(data: dict[str, Any]) -> str:
    """For each call, its slowest placement against its fastest.

    The extremes of noisy times lie apart by chance alone. So the control's samples choose the two
    placements and the other samples time them, and the other way round.
    """
    calls = Calls(data, compares_rows=True)
    pair = calls.names(OURS, CONTROL)

    def per_byte(names: list[str], row: int) -> float:
        return median(each for name in names for each in calls.times(name, row)) / calls.bytes[row]

    lines, spreads = [], {}
    for group, rows in calls.groups.items():
        spread = []
        for chooser, timer in (pair, pair[::-1]):
            ranked = sorted(rows, key=partial(per_byte, [chooser]))
            spread.append(per_byte([timer], ranked[-1]) / per_byte([timer], ranked[0]))
        spreads[group] = geometric_mean(spread)
        best, *_, worst = sorted(rows, key=partial(per_byte, pair))
        cells = [
            f"{number(per_byte(pair, row) * calls.bytes[row])}{calls.mark(row, *pair)}"
            f" ({calls.labels[row]})"
            for row in (best, worst)
        ]
        plain = per_byte(pair, worst) / per_byte(pair, best)
        lines.append([group, *cells, f"{plain:.2f}x", ratio(spreads[group])])
    worst_group = max(spreads, key=spreads.__getitem__)
    header = ["µs (offsets of input, output)", "Fastest", "Slowest", "Ratio", "Repeated"]
    return calls.with_notes(
        table(header, lines),
        f"The repeated ratio is {ratio(geometric_mean(spreads.values()))} in the geometric mean,",
        f"and at worst {ratio(spreads[worst_group])} ({worst_group}).",
    )


def latency(data: dict[str, Any]) -> str:
    """Ours less the bare loop, for each way in which the cores lay."""
    calls, programs = Calls(data), data["programs"]
    remaining, lines = sorted(barriers(programs)), []
    while remaining:
        alike = [each for each in remaining if each < 2 * remaining[0]]
        remaining, barrier = remaining[len(alike) :], median(alike)
        for row in calls.rows:
            bare, own = (
                comparable(programs[name]["samples"][row], barrier)
                for name in calls.names(LIMIT, OURS)
            )
            if bare and own:
                extra = f"**{median(own) - median(bare):+.2f}**"
                lines.append([calls.titles[row], f"{barrier:.2f}", cell(bare), cell(own), extra])
    return table(["µs", "Bare barrier", "Bare loop", "fusecomm", "Difference"], lines)
