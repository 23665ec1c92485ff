"""Benchmarks fusecomm beside its peers, interleaved, and prints Markdown tables."""

import argparse
import random
import re
import statistics
import sys
from pathlib import Path

from contestants import ROOT, Sample, fits
from jobs import JOBS
from suites import SUITES, Column, Suite
from tables import cell, markdown

# By column title, then row, then round.
Times = dict[str, list[list[float]]]
CONTROL = "control"


def measure(name: str, suite: Suite, rounds: int, only: str) -> Times:
    # Timing one program against itself shows how much of a ratio is noise.
    first = suite.ours[0]
    entries = [
        column for column in suite.columns if re.search(only, column.title) or column in suite.ours
    ]
    entries.append(Column(CONTROL, first.contestant, first.cases))
    samples: dict[str, list[list[Sample]]] = {
        each.title: [[] for _ in suite.rows] for each in entries
    }

    def take(column: Column, rows: list[int]) -> None:
        if sys.stderr.isatty():
            print(f"\r\033[K{name}: {column.title}", end="\r", file=sys.stderr)
        timed = column.contestant.time([column.cases[row] for row in rows]) if rows else []
        for row, sample in zip(rows, timed, strict=True):
            samples[column.title][row].append(sample)

    shuffler = random.Random(0)
    for _ in range(rounds):
        for column in shuffler.sample(entries, len(entries)):
            take(column, list(range(len(suite.rows))))

    # A virtual machine's cores move between chips, which changes every time severalfold. So only
    # samples from the usual placement count, and cells with too few of those are measured again.
    barriers = [
        time for rows in samples.values() for row in rows for each in row for time in each.barriers
    ]
    usual = statistics.median(barriers or [0])

    def comparable(row: list[Sample]) -> list[float]:
        return [
            each.microseconds
            for each in row
            if all(usual / 1.5 < time < usual * 1.5 for time in each.barriers)
        ]

    for _ in range(3 * rounds):
        for column in entries:
            rows = enumerate(samples[column.title])
            take(column, [index for index, row in rows if len(comparable(row)) <= rounds // 2])
    return {
        title: [comparable(row) or [each.microseconds for each in row] for row in rows]
        for title, rows in samples.items()
    }


def table(suite: Suite, times: Times) -> str:
    medians = {
        title: [statistics.median(samples) for samples in rows] for title, rows in times.items()
    }
    peers = [column.title for column in suite.peers if column.title in times]
    ours = [column.title for column in suite.ours]
    hidden = peers if suite.sizes_across else []
    shown = [
        column.title
        for column in suite.columns
        if column.title in times and column.title not in hidden
    ]
    header = ["µs", *(["Best peer"] if hidden else []), *shown]
    header += [
        "Speed-up" + (f", {title.split(', ')[-1]}" if len(ours) > 1 else "") for title in ours
    ]
    lines = []
    speedups: dict[str, list[float]] = {title: [] for title in ours}
    for row, label in enumerate(suite.rows):
        best = min((medians[title][row], title) for title in peers)[1]
        for title in ours:
            speedups[title].append(medians[best][row] / medians[title][row])
        cells = [f"{cell(times[best][row])} ({best})"] if hidden else []
        cells += [cell(times[title][row]) for title in shown]
        lines.append([label, *cells, *(f"**{speedups[title][row]:.2f}x**" for title in ours)])
    if len(suite.rows) > 2:
        means = [f"**{statistics.geometric_mean(speedups[title]):.2f}x**" for title in ours]
        lines.append(["Geometric mean", *[""] * (len(header) - len(ours) - 1), *means])
    control = [again / once for again, once in zip(medians[CONTROL], medians[ours[0]], strict=True)]
    body = markdown(header, lines)
    return f"{body}\n\nControl, against itself: {min(control):.2f}x to {max(control):.2f}x."


def summary(suite: Suite, times: Times) -> str:
    """The table for the docs: only the best peer, with the cases side by side."""
    median = statistics.median
    rows = range(len(suite.rows))
    best = [
        min((median(times[peer.title][row]), peer.title) for peer in suite.peers) for row in rows
    ]
    speedups = {
        ours.title: [best[row][0] / median(times[ours.title][row]) for row in rows]
        for ours in suite.ours
    }
    control = [
        median(times[CONTROL][row]) / median(times[suite.ours[0].title][row]) for row in rows
    ]
    notes = f"Control: {min(control):.2f}x to {max(control):.2f}x."
    if suite.sizes_across:
        title = suite.ours[0].title
        grid: dict[str, dict[str, str]] = {}
        for row, label in enumerate(suite.rows):
            name, size = label.split(", ")
            grid.setdefault(name, {})[size] = (
                f"**{speedups[title][row]:.2f}x** ({cell(times[title][row])})"
            )
        sizes = list(next(iter(grid.values())))
        lines = [
            [name, *cells.values(), *[""] * (len(sizes) - len(cells))]
            for name, cells in grid.items()
        ]
        mean = f"Geometric mean: {statistics.geometric_mean(speedups[title]):.2f}x."
        return f"{markdown(['Speed-up (µs)', *sizes], lines)}\n\n{mean} {notes}"
    only = suite.peers[0].title if len(suite.peers) == 1 else ""
    lines = [
        [
            only or "Best peer",
            *(
                cell(times[best[row][1]][row]) + ("" if only else f" ({best[row][1]})")
                for row in rows
            ),
        ]
    ]
    lines += [[column.title, *map(cell, times[column.title])] for column in suite.marks]
    lines += [
        [title, *(f"**{ratios[row]:.2f}x** ({cell(times[title][row])})" for row in rows)]
        for title, ratios in speedups.items()
    ]
    return f"{markdown(['µs', *suite.rows], lines)}\n\n{notes}"


def replace_section(page: Path, name: str, text: str) -> None:
    """Puts `text` between the page's <!-- name --> and <!-- end --> comments."""
    pattern = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    updated, found = pattern.subn(lambda match: f"{match[1]}{text}\n{match[2]}", page.read_text())
    if found != 1:
        raise SystemExit(f"{page} has no section <!-- {name} -->")
    page.write_text(updated)


def plot(suite: Suite, times: Times, file: Path) -> None:
    from matplotlib import pyplot  # noqa: PLC0415 (only --write needs it)

    sizes = [int(case.rsplit(":", 1)[1]) for case in suite.ours[0].cases]
    best = [
        min(statistics.median(times[peer.title][row]) for peer in suite.peers)
        for row in range(len(sizes))
    ]
    figure, axes = pyplot.subplots(figsize=(8, 4.2), layout="constrained")
    for column in suite.columns:
        speeds = [
            fastest / statistics.median(samples)
            for fastest, samples in zip(best, times[column.title], strict=True)
        ]
        style = "o-" if column in suite.ours else ":" if column in suite.marks else "-"
        axes.plot(
            sizes, speeds, style, label=column.title, linewidth=2.5 if column in suite.ours else 1.2
        )
    axes.set(
        xscale="log",
        ylim=(0, None),
        ylabel="Speed relative to the best peer",
        title="All-reduce, 2 ranks",
    )
    axes.set_xticks(sizes, suite.rows)
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(file, dpi=110)


def main() -> None:
    names = [*SUITES, *JOBS]
    parser = argparse.ArgumentParser(prog="./dev compare", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"default: all of {', '.join(names)}"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--ranks", type=int, default=2, help="for the suites; at most the cores")
    parser.add_argument("--only", default="", metavar="REGEX", help="run just the peers that match")
    parser.add_argument(
        "--against", type=Path, metavar="DIR", help="the peer is the fusecomm installed there"
    )
    parser.add_argument(
        "--write", action="store_true", help="also update docs/performance.md and its plot"
    )
    options = parser.parse_args()
    if unknown := set(options.suites) - set(names):
        parser.error(f"there is no suite {', '.join(unknown)}; use {', '.join(names)}")
    if options.rounds < 1 or (options.write and (options.only or options.against)):
        parser.error("--rounds must be at least 1, and --write needs every peer")
    if options.ranks != 2 and (options.ranks < 2 or not fits(options.ranks)):
        parser.error("--ranks must be from 2 to the number of cores")
    if options.ranks != 2 and (options.write or set(options.suites) & set(JOBS)):
        parser.error(f"--ranks excludes --write and {', '.join(JOBS)}")
    for name in options.suites or (names if options.ranks == 2 else SUITES):
        if name in JOBS:
            text = short = JOBS[name](options.rounds)
        else:
            suite = SUITES[name](options.ranks)
            if options.against:
                suite = suite.against(options.against)
            times = measure(name, suite, options.rounds, options.only)
            text, short = table(suite, times), summary(suite, times) if options.write else ""
            if options.write and name == "all_reduce":
                plot(suite, times, ROOT / "docs/all_reduce.png")
        print(f"## {name}\n\n{text}\n", flush=True)
        if options.write:
            replace_section(ROOT / "docs/performance.md", name, short)


if __name__ == "__main__":
    main()
