"""The harness, the choice of samples and the renderer of ./dev compare. No speed is asserted."""

import os
import random
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path("benchmarks").absolute()))

import results
from measure import rounds
from measure.contestants import Contestant
from measure.jobs import JOBS
from measure.processes import Failed, Running
from measure.suites import COLLECTIVES, SUITES, Case, Choice, Program, Row, Suite
from render import calls, page
from samples import hopeless

NEAR, FAR = 0.1, 0.45
PAGE = Path("docs/performance.md")


def built(program, ranks=2):
    command = ["fusecomm", "run", "-n", str(ranks), "--", f"benchmarks/{program}"]
    return Contestant(program, ranks, command)


def data_of(labels, **programs):
    """Each program is its role and then, for each row, its (time, barrier) pairs."""
    return {
        "rows": [{"group": "g", "label": label, "bytes": 8} for label in labels],
        "programs": {
            name: {"role": role, "samples": [[[t, b, b] for t, b in row] for row in rows]}
            for name, (role, *rows) in programs.items()
        },
    }


def test_a_suite_is_measured_saved_and_shown(tmp_path):
    # More ranks than cores make the harness yield, so this is quick on a busy machine too.
    own = built("time_fusecomm", os.cpu_count() + 1)
    choose, part = random.Random(0), 4 * own.ranks
    rows = [
        Row(name, "odd", Case(name, [part * choose.randrange(1, 9999, 2)], 4, 60, memory))
        for name in ["all_reduce", *COLLECTIVES]
        for memory in [choose.choice(["user", "fresh", "bucket"])]
    ]
    programs = [Program("ours", own), Program("peer", own).named("<Other>")]
    data = rounds.measure(Suite(rows, programs).narrowed(Choice()), seconds=0)
    run = {"machine": {}, "tables": {"collectives": {"seconds": 1.5e-7, "data": data}}}
    results.save(run, tmp_path / "run.json")
    assert results.load(tmp_path / "run.json") == {"format": 1, **run}
    shown = page.section(run, "collectives", every_program=True)
    assert r"\<Other\>" in shown and all(f"| {row.group} | **" in shown for row in rows)


def test_the_harness_refuses_a_wrong_result():
    # The program sends only the first of several sizes, while the harness expects them all.
    with Running(built("time_fusecomm")) as program, pytest.raises(Failed, match="a wrong result"):
        program.time(str(Case("broadcast", [64, 64])))


def test_the_best_peer_the_mean_and_the_worst_case():
    data = data_of(
        ["small", "large"],
        own=("ours", [(1, FAR)], [(10, FAR)]),
        again=("control", [(1.1, FAR)], [(10, FAR)]),
        first=("peer", [(8, FAR)], [(30, FAR)]),
        second=("peer", [(9, FAR)], [(5, FAR)]),
    )
    assert "| small | 8.00 (first) | **8.00x** (1.00) |" in calls.by_size(data)
    shown = calls.by_collective(data)
    assert "mean is **2.00x**, and the worst case is **0.50x** (g, large)" in shown
    assert "from 1.00x to 1.10x" in shown


def test_times_are_compared_only_while_the_cores_lay_alike():
    data = data_of(
        ["both", "near", "apart"],
        own=("ours", [(1, NEAR), (4, FAR), (4, FAR)], [(1, NEAR), (4, FAR)], [(1, NEAR)]),
        again=("control", [(4, FAR)] * 9, [(1, NEAR)], [(4, FAR)]),
        peer=("peer", [(8, FAR), (2, NEAR), (2, NEAR)], [(3, NEAR)], [(8, FAR)]),
    )
    shown = calls.by_size(data)
    assert "| both | 8.00 | **2.00x** (4.00 ±0%) |" in shown
    assert "| near | 3.00† | **3.00x** (1.00†) |" in shown
    assert "(1.00‡)" in shown


def test_a_peer_is_hopeless_only_where_it_has_lost():
    programs = data_of(
        ["row"],
        best=("peer", [(1, NEAR)]),
        close=("peer", [(1.4, NEAR)]),
        behind=("peer", [(2, NEAR)]),
        far_behind=("peer", [(4, NEAR)]),
        timed_elsewhere=("peer", [(9, FAR)]),
        own=("ours", [(9, NEAR)]),
    )["programs"]
    assert hopeless(programs, 0, NEAR) == {"behind", "far_behind"}
    assert hopeless(programs, 0, FAR) == {"far_behind"}


@pytest.mark.parametrize(("again", "repeated"), [([1, 1, 4], "4.00x"), ([2, 1, 1], "0.71x")])
def test_a_slow_offset_counts_only_if_it_repeats(again, repeated):
    data = data_of(
        ["a", "b", "c"],
        own=("ours", *([(time, FAR)] for time in (1, 1, 4))),
        again=("control", *([(time, FAR)] for time in again)),
    )
    assert f"at worst **{repeated}**" in calls.offsets(data)


def test_the_page_has_a_place_for_every_table():
    names = [match[2] for match in page.SECTION.finditer(PAGE.read_text())]
    assert sorted(names) == sorted(["machine", *SUITES, *JOBS])


def test_the_page_shows_the_committed_results():
    text = PAGE.read_text()
    assert page.filled(text, results.load(PAGE.with_suffix(".json"))) == text


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{", "cannot read"),
        ("[]", "was not saved by"),
        ('{"format": 2, "machine": {}, "tables": {}}', "has format 2"),
    ],
)
def test_a_bad_file_is_refused(text, words, tmp_path):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(SystemExit, match=words):
        results.load(tmp_path / "run.json")
