import json
import random
import re
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest

from command import refusal, report, run

COLLECTIVES = [
    *("all_reduce", "reduce_scatter", "reduce_scatterv", "all_gather", "all_gatherv", "broadcast"),
    *("reduce", "gather", "gatherv", "scatter", "scatterv", "alltoall", "alltoallv", "sendrecv"),
]
SMALL = "-b 1K -e 1K -n 3"
FORMAT_1 = Path("tests/data/bench_v1.json")


def table(arguments):
    """The titles of the columns, and the rows."""
    lines = run(f"bench {arguments}").stdout.splitlines()
    titles = next(line[1:].split() for line in lines if "algbw" in line)
    return titles, [line.split() for line in lines if not line.startswith("#")]


def calls_of(arguments, tmp_path):
    """The names of rank 0's calls, by the library's own trace."""
    trace = tmp_path / "trace.json"
    run(f"bench {arguments}", env={"FUSECOMM_TRACE": str(trace)})
    events = json.loads(trace.read_text())["traceEvents"]
    return [event["name"] for event in events if event["ph"] == "X" and event["pid"] == 0]


@pytest.mark.parametrize("backend", ["shm", "tcp"])
@pytest.mark.parametrize("collective", [*COLLECTIVES, "barrier"])
def test_every_collective_is_checked(collective, backend):
    result = report(
        f"bench {collective} --ranks 3 -b 96 -e 1M -f 32 -n 2", env={"FUSECOMM_BACKEND": backend}
    )
    assert result["backend"] == backend
    assert [row["wrong"] for row in result["rows"]] == [0] * (1 if collective == "barrier" else 3)


@pytest.mark.parametrize("seed", range(len(COLLECTIVES)))
def test_random_flags_give_right_results_and_ordered_percentiles(seed):
    choose = random.Random(seed)
    offsets, size = (choose.randrange(4096), choose.randrange(4096)), choose.randrange(24, 300_000)
    dtype = choose.choice(["half", "double", "int8", "uint32", "uint64", "bfloat16"])
    result = report(
        f"bench {COLLECTIVES[seed]} -g {choose.randint(2, 3)} -b {size} -e {size} -n 4 -r all"
        f" --offset {offsets[0]},{offsets[1]} -u {choose.randrange(9)} -d {dtype} -o all"
        f" -z {choose.randrange(4)} -m {choose.randint(1, 2)} -R {choose.randrange(3)}"
        f" -a {choose.randrange(2)}"
    )
    assert (result["in_offset"], result["out_offset"]) == offsets
    for row in result["rows"]:
        assert row["wrong"] == 0
        assert 0 < row["min_us"] <= row["median_us"] <= row["p99_us"] == row["max_us"]
        assert row["min_us"] <= row["time_us"] <= row["max_us"]


def test_the_default_columns_are_those_of_nccl_tests():
    titles, rows = table("all_reduce --ranks 2 -b 1K -e 1K -d all -o all -n 1")
    assert titles == ["size", "count", "type", "redop", "root"] + 2 * [
        *("time", "algbw", "busbw", "#wrong")
    ]
    assert rows[0][:5] == ["1024", "256", "float32", "sum", "-1"] and len(rows) == 4 * 5 + 5 * 8
    assert {(row[8], row[12], len(row)) for row in rows} == {("0", "0", 13)}


def test_other_columns_follow_when_asked_for():
    titles, (row,) = table(f"all_reduce -g 2 {SMALL} --percentiles --overlap -S 1")
    assert titles[13:] == [*2 * ["median", "p99"], "call", "compute", "both", "hidden", "timestamp"]
    assert re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d", " ".join(row[21:]))
    titles, (row,) = table(f"sendrecv -g 2 {SMALL} -I 1 -K 2 -C 1")
    assert titles[5:13] == [
        "cputime",
        "algbw",
        "busbw",
        "#wrong",
        "i_min",
        "i_max",
        "i_p99",
        "i_cv%",
    ]
    assert row[9] == row[10] == row[11] and row[12:] == ["0.00", *8 * ["N/A"]]


def test_buffers_lie_where_malloc_puts_them_by_default():
    for flags, expected in (("", ("user", 16, 16)), ("--memory bucket", ("bucket", 0, 0))):
        result = report(f"bench all_reduce --ranks 2 {SMALL} {flags}")
        assert (result["memory"], result["in_offset"], result["out_offset"]) == expected


@pytest.mark.parametrize("form", [0, 1], ids=["short", "long"])
def test_every_flag_of_nccl_tests_is_taken(form, tmp_path):
    # Those of nccl-tests 2.19.6.
    flags = f"""t nthreads 2, g ngpus 2, b minbytes 1K, e maxbytes 2K,
        i stepbytes 1K, f stepfactor 2,
        n iters 3, m agg_iters 2, w warmup_iters 0, N run_cycles 2, p parallel_init 1, c check 2,
        o op max, d datatype f8e4m3, r root -1, z blocking 3, y stream_null 1, T timeout 100,
        G cudagraph 0, C report_cputime 1, S report_timestamps 1, J output_file {tmp_path}/run.json,
        a average 3, R local_register 2, x cta_policy 0, D device_implementation 0,
        V device_cta_count 8, M memory 1, u unalign 1, I per_iter_timing 1, K per_iter_skip 1"""
    words = [each.split() for each in flags.split(",")]
    run(
        "bench broadcast_perf",
        *(w for each in words for w in ("-" * (form + 1) + each[form], each[2])),
    )
    result = json.loads((tmp_path / "run.json").read_text())
    assert (result["ranks"], result["memory"]) == (4, "bucket")
    assert [(row["root"], row["bytes"], row["wrong"]) for row in result["rows"]] == 2 * [
        (root, size, 0) for root in range(4) for size in (1024, 2048)
    ]
    assert 0 < result["resident_bytes"]["after_startup"] <= result["resident_bytes"]["peak"]


@pytest.mark.parametrize(("blocking", "barriers"), [(0, 0), (1, 12), (2, 0), (3, 6)])
def test_blocking_modes_make_the_barriers_of_nccl_tests(blocking, barriers, tmp_path):
    calls = calls_of(f"broadcast -g 2 {SMALL} -w 0 -c 0 -m 2 -z {blocking}", tmp_path)
    assert (calls.count("broadcast"), calls.count("barrier")) == (12, 2 + barriers)


def test_no_cycles_means_no_end():
    command = ["fusecomm", "bench", "barrier", "-g", "2", "-N", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        lines = [process.stdout.readline() for _ in range(30)]
        process.terminate()
        process.communicate()
    assert lines[-1].split()[:2] == ["0", "0"]


@pytest.mark.parametrize("backend", ["shm", "tcp"])
@pytest.mark.parametrize("test", ["latency", "osu_bw -W 5"])
def test_the_tests_between_two_ranks_are_checked(test, backend):
    rows = report(f"bench {test} -g 2 -b 0 -e 1M -i 512K -n 2", env={"FUSECOMM_BACKEND": backend})
    assert [(row["wrong"], row["in_place"]) for row in rows["rows"]] == [(0, None)] * 3


def test_overlap_is_the_share_of_the_call_that_compute_hides():
    overlap = report("bench all_reduce -g 2 -b 1M -e 1M -n 3 --overlap")["rows"][0]["overlap"]
    exposed = (overlap["both_us"] - overlap["compute_us"]) / overlap["call_us"]
    assert overlap["hidden"] == pytest.approx(min(max(1 - exposed, 0), 1))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "name a test"),
        ("allredcue -g 2", "no collective 'allredcue'"),
        ("all_reduce -g 2 -b 2M -e 1M", "larger"),
        ("all_reduce -g 2 -G 1", "a replayed graph"),
        ("all_reduce -g 2 -D 1", "kernels of nccl-tests"),
        ("all_reduce -g 2 -x 1", "NCCL_CTA_POLICY"),
        ("all_reduce -g 2 -o mulsum", "a factor of its own"),
        ("all_reduce -g 2 -d f8e4m3", "moved but not reduced"),
        ("all_reduce -g 2 --ranks 3", "a process is one rank"),
        ("all_reduce -g 2 -K 20", "none of the 20"),
        ("all_reduce -g 2 -N 0 --json", "never ends"),
        ("all_reduce -g 2 --offset 4096", "below 4096"),
        ("all_reduce -g 2 other.json", "only --html"),
        ("latency -g 3", "takes 2 ranks"),
        ("bandwidth -g 2 --overlap", "waits for a reply"),
        ("--html first.json second.json", "would overwrite"),
        ("--html page.html" + 11 * " run.json", "up to 10"),
    ],
)
def test_bad_usage_names_the_cause(arguments, words):
    assert words in refusal(f"bench {arguments}")


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(file.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)

    def lines(self):
        points = (each["points"].split() for tag, each in self.tags if tag == "polyline")
        return [[tuple(map(float, point.split(","))) for point in line] for line in points]


def test_a_page_draws_an_old_run_a_saved_one_and_the_present_one(tmp_path):
    label, saved = "<script>'\"&amp;{{ é }}", tmp_path / "<b>&.json"
    run("bench AllReduce -g 2 -b 0 -e 4K -f 64 -n 2 -J", saved)
    run(f"bench all_reduce -g 2 {SMALL} --label", label, "--html", tmp_path / "p", FORMAT_1, saved)
    page = Page(tmp_path / "p")
    assert {label, str(saved), str(FORMAT_1), "all_reduce (float32, sum)"} <= set(page.texts)
    assert [len(line) for line in page.lines()] == 2 * [5, 5, 3, 3, 1, 1]
    assert not any(tag == "script" or {"src", "href"} & set(each) for tag, each in page.tags)


def test_the_axes_are_logarithmic_for_size_and_time_and_linear_for_bandwidth(tmp_path):
    saved = json.loads(FORMAT_1.read_text())
    saved["rows"] = [
        saved["rows"][0] | {"bytes": 8**i, "time_us": 10**i, "busbw_gbs": i, "in_place": None}
        for i in (3, 1, 2)
    ]
    saved["rows"][0]["wrong"] = 1
    (tmp_path / "run.json").write_text(json.dumps(saved))
    run("bench --html", tmp_path / "p", tmp_path / "run.json")
    page = Page(tmp_path / "p")
    assert "This run gave wrong results." in page.texts and len(page.lines()) == 2
    for first, middle, last in page.lines():
        assert first[0] < last[0] and first[1] > last[1]
        assert middle == pytest.approx(
            [(a + b) / 2 for a, b in zip(first, last, strict=True)], 0.01
        )


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: "", "is not JSON"),
        (lambda text: text[:500], "is not JSON"),
        (lambda text: "[]", 'no "rows"'),
        (lambda text: '{"format": 3}', "format 3"),
        (lambda text: text.replace('"bytes":64', '"bytes":"64"'), 'row 2: "bytes"'),
        (lambda text: text.replace('"time_us":', '"time_us":-'), 'row 1: "time_us"'),
        (lambda text: text.replace('"rows":[', '"rows":[7,'), "row 1"),
        (lambda text: text.replace('"shm"', "{}"), '"backend"'),
    ],
)
def test_a_bad_file_is_named_and_leaves_the_page_alone(damage, words, tmp_path):
    bad, page = tmp_path / "bad.json", tmp_path / "page.html"
    bad.write_text(damage(FORMAT_1.read_text()))
    page.write_text("earlier")
    message = refusal("bench --html", page, FORMAT_1, bad)
    assert words in message and str(bad) in message and page.read_text() == "earlier"
