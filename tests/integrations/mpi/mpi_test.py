"""Unchanged MPI programs under `fusecomm mpi`, on real MPIs."""

import dataclasses
import json
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from tests.integrations.mpi.mpis import ALL, INTEL, MPI4PY, MPICH, OPEN_MPI

HERE = Path(__file__).parent
ON_EACH = pytest.mark.parametrize("mpi", ALL, ids=lambda mpi: mpi.name)
ON_FUSECOMM = "--route fusecomm"
UNCOMPARED = "--route mpi --compare later"


@pytest.fixture(scope="session")
def programs(tmp_path_factory):
    return tmp_path_factory.mktemp("programs")


def under_fusecomm(options=""):
    return ["fusecomm", "mpi", "--report", *options.split(), "--"]


@pytest.fixture
def run(programs, tmp_path):
    """Runs a C program of this folder, given as its command line. `options=None` leaves us out."""

    def run(mpi, ranks, line, options="", env=None, check=True):
        name, *arguments = line.split()
        program = mpi.build(HERE / f"{name}.c", programs)
        prefix = [] if options is None else under_fusecomm(options)
        result = mpi.run(ranks, *prefix, program, *arguments, cwd=tmp_path, env=env)
        assert not check or result.returncode == 0, result.stderr
        return result

    return run


def routes(result):
    """For each collective, its calls on fusecomm, compared first, and compared later."""
    rows = re.findall(r"^MPI_(\w+) +(\d+) +(\d+) +(\d+)$", result.stderr, re.M)
    return {name: [int(count) for count in counts] for name, *counts in rows}


@ON_EACH
def test_the_declared_abi_is_that_of_the_real_header(mpi, programs):
    program = mpi.build(HERE / "abi.cc", programs, "c++ -DMPICH_SKIP_MPICXX -DOMPI_SKIP_MPICXX")
    lines = subprocess.check_output(program, text=True).splitlines()
    assert len(lines) > 80 and [line for line in lines if not line.startswith("equal")] == []


@pytest.mark.parametrize(
    ("mpi", "ranks", "calls", "settings"),
    [
        (OPEN_MPI, 2, 2000, [""]),
        (OPEN_MPI, 3, 1000, ["", ON_FUSECOMM, UNCOMPARED, "--route fastest --compare fastest"]),
        (OPEN_MPI, 4, 500, [ON_FUSECOMM]),
        *((mpi, 2, 300, ["", ON_FUSECOMM]) for mpi in ALL[1:]),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_random_calls_give_the_results_of_the_mpi(run, tmp_path, mpi, ranks, calls, settings):
    def hashes(options):
        result = run(mpi, ranks, f"random_calls {ranks + calls} {calls}", options)
        files = [tmp_path / f"hashes.{rank}" for rank in range(ranks)]
        return routes(result), [file.read_text().splitlines() for file in files]

    _, expected = hashes(None)
    for options in settings:
        taken, results = hashes(options)
        assert results == expected, options
        route = 2 if options == UNCOMPARED else 0
        assert len(taken) == 15 and sum(calls[route] > 0 for calls in taken.values()) >= 14


def test_random_calls_between_hosts(run, tmp_path):
    run(OPEN_MPI, 3, "random_calls 7 600", None)
    expected = (tmp_path / "hashes.2").read_text()
    for options in ["", ON_FUSECOMM]:
        env = {"FUSECOMM_BACKEND": "tcp", "FUSECOMM_INTERFACE": "lo"}
        assert routes(run(OPEN_MPI, 3, "random_calls 7 600", options, env))["Bcast"][0] > 0
        assert (tmp_path / "hashes.2").read_text() == expected


LEGAL = (
    "mpi_progresses requests_progress mixed_requests crossed_requests early_return "
    "intercommunicator constructors unusual_buffers one_sided file invalid_arguments "
    "call_in_finalize"
)


@ON_EACH
@pytest.mark.parametrize("options", ["", ON_FUSECOMM])
def test_legal_programs_work(run, mpi, options):
    assert (
        routes(run(mpi, 2, f"legal free_with_pending_calls {LEGAL}", options))["Allreduce"][0] > 10
    )


@pytest.mark.parametrize("options", ["", UNCOMPARED])
def test_legal_programs_work_on_three_ranks(run, options):
    run(OPEN_MPI, 3, f"legal slow_rank {LEGAL}", options)


@pytest.mark.parametrize("mpi", [OPEN_MPI, MPICH], ids=lambda mpi: mpi.name)
def test_threads_work_at_once(run, mpi):
    assert routes(run(mpi, 2, "legal threads"))["Iallreduce"] == [61, 0, 0]


def test_a_program_may_have_more_communicators_than_descriptors(programs, tmp_path):
    program = OPEN_MPI.build(HERE / "legal.c", programs)
    script = f"ulimit -n 1024; {program} many_communicators"
    result = OPEN_MPI.run(3, *under_fusecomm(), "sh", "-c", script, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert sum(routes(result)["Allreduce"]) > 200


def test_ranks_may_reduce_with_different_datatypes(run):
    taken = routes(run(MPICH, 2, "legal derived_reduction"))
    assert taken == {"Allreduce": [1, 0, 0], "Iallreduce": [1, 0, 0]}


def test_small_all_reduces_are_fused(run):
    report = run(OPEN_MPI, 3, "legal fusion").stderr
    calls, all_reduces = map(int, re.search(r"(\d+) calls .* fused into (\d+)", report).groups())
    assert calls > 50 and all_reduces < calls / 4


def test_timing_does_not_choose_the_order_of_a_sum(run):
    result = run(OPEN_MPI, 5, "legal repeated_sum")
    assert result.stdout.split() == ["3"]  # ((1e8 + 1) + (-1e8 + 1)) + 3, in float32.
    assert routes(result)["Allreduce"] == [300, 0, 0]
    by_timing = run(OPEN_MPI, 5, "legal repeated_sum", "--route fastest --compare fastest")
    assert routes(by_timing)["Allreduce"][0] < 300


MISTAKES = {
    "count": "count .* rank 2 has 5",
    "large_count": "rank 2 has 100000",
    "no_count": "rank 2 has 0",
    "type": "rank 2 has float32",
    "type_of_mpi": r'rank 2 has "MPI_Allreduce\(64 bytes, MPI_MAX\)',
    "op": "rank 2 has max",
    "op_of_user": "rank 2 has .*user op",
    "count_with_user_op": r'rank 2 has "MPI_Allreduce\(20 bytes, user op\)',
    "root": "root .* rank 2 has 2",
    "broadcast_size": "rank 2 has 400000",
    "own_part": "rank 2 sends 12 bytes to itself, but expects 16",
    "collective": "rank 2 has barrier",
    "skipped": "rank 2 has barrier",
    "swapped": "rank 2 has max",
    "gatherv": "rank 2 sends 12 bytes to rank 0, which expects 16",
    "alltoallv": "rank 2 sends 12 bytes to rank 0, which expects 16",
    "request_count": r'rank 2 has "MPI_Iallreduce\(5 x int32',
    "request_size": "rank 2 has",
    "request_op": "rank 2 has .*user op",
    "swapped_requests": "rank 2 has",
}


def errors(result):
    return {
        (name, int(rank)): text
        for name, rank, text in (line.split(" ", 2) for line in result.stdout.splitlines())
    }


@pytest.mark.parametrize("repeats", [0, 5])
def test_every_rank_s_error_handler_is_told_who_made_the_mistake(run, repeats):
    expected = MISTAKES | ({} if repeats else {"broadcast_type": "rank 2 has float32"})
    got = errors(run(OPEN_MPI, 3, f"mistakes return {repeats} {' '.join(expected)}"))
    for name, pattern in expected.items():
        for rank in range(3):
            assert re.search(pattern, got[name, rank]), (name, rank)


@pytest.mark.parametrize("mpi", ALL[1:], ids=lambda mpi: mpi.name)
def test_error_handlers_work_on_the_other_mpis(run, mpi):
    got = errors(run(mpi, 2, "mistakes return 0 count swapped_requests"))
    assert len(got) == 4 and all("rank 1 has" in text for text in got.values())


def test_calls_for_the_mpi_are_all_compared_first(run):
    names = [name for name in MISTAKES if "request" not in name]
    line = f"mistakes return 100 {' '.join(names)}"
    got = errors(run(OPEN_MPI, 3, line, "--route mpi"))
    assert len(got) == 3 * len(names) and all("rank 2 " in text for text in got.values())


@ON_EACH
def test_by_default_a_mistake_ends_the_job(run, mpi):
    result = run(mpi, 2, "mistakes fatal 0 skipped", check=False)
    assert result.returncode != 0 and "rank 1 has barrier" in result.stderr
    assert "MPI_Allreduce(4 x int32, MPI_SUM)" in result.stderr or "MPI_Finalize" in result.stderr


@pytest.mark.parametrize(
    "line",
    [
        "fatal 3 count",
        "fatal 3 root",
        "fatal 3 swapped",
        "fatal 3 gatherv",
        "return 3 op",
        "fatal 3 request_op",
    ],
)
def test_a_mistake_is_found_after_the_others_have_entered_the_mpi(run, line):
    result = run(OPEN_MPI, 3, f"mistakes {line}", UNCOMPARED, check=False)
    assert result.returncode != 0 and re.search("rank 2 (has|sends)", result.stderr)


@pytest.mark.parametrize("options", ["", UNCOMPARED])
def test_status_shows_who_holds_up_the_job(programs, tmp_path, options):
    program = OPEN_MPI.build(HERE / "legal.c", programs)
    with OPEN_MPI.start(4, *under_fusecomm(options), program, "held_up", cwd=tmp_path) as job:
        awaited, deadline = None, time.monotonic() + 60
        while awaited != [1] and time.monotonic() < deadline:
            time.sleep(0.2)
            if (tmp_path / "late").exists():
                status = subprocess.check_output(["fusecomm", "status", "--json", str(job.pid)])
                awaited = json.loads(status)["waiting_for"]
        (tmp_path / "go").touch()
        assert awaited == [1] and job.wait(60) == 0


def test_python_loads_the_mpi_late_and_through_a_script(tmp_path):
    script = tmp_path / "start.sh"
    script.write_text(f"#!/bin/sh\nls / >/dev/null\n{MPI4PY.prefix}/bin/python {HERE}/arrays.py\n")
    script.chmod(0o755)
    result = MPI4PY.run(3, *under_fusecomm(), "start.sh", cwd=tmp_path, env={"PYTHONPATH": ""})
    assert result.stdout.count("rank 1 has 5") == 3, result.stderr
    assert routes(result)["Iallreduce"] == [20, 0, 0]


@pytest.mark.skipif(not shutil.which("gfortran"), reason="needs gfortran")
@pytest.mark.parametrize(("mpi", "bindings"), [(OPEN_MPI, "-lmpi_mpifh"), (MPICH, "-lmpifort")])
def test_fortran_programs_run_on_fusecomm(programs, tmp_path, mpi, bindings):
    program = mpi.build(HERE / "sums.f90", programs, "gfortran -w", bindings)
    result = mpi.run(2, *under_fusecomm(), program, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert routes(result) == {"Allreduce": [1, 0, 0], "Iallreduce": [1, 0, 0]}


def test_intel_s_benchmarks_run(tmp_path):
    names = [
        "Allreduce",
        "Reduce",
        "Reduce_scatter",
        "Reduce_scatter_block",
        "Allgather",
        "Allgatherv",
        "Alltoall",
        "Alltoallv",
        "Bcast",
        "Gather",
        "Gatherv",
        "Scatter",
        "Scatterv",
        "Barrier",
    ]
    arguments = [INTEL.prefix / "bin/IMB-MPI1", "-msglog", "12:17", "-iter", "5", *names]
    env = {"LD_LIBRARY_PATH": f"{INTEL.prefix}/lib"}
    result = INTEL.run(2, *under_fusecomm(), *arguments, cwd=tmp_path, env=env)
    assert result.returncode == 0 and "All processes entering MPI_Finalize" in result.stdout
    assert all(routes(result)[name][0] > 0 for name in names)


def test_with_a_gpu_s_driver_the_mpi_moves_the_data(run, tmp_path):
    driver = tmp_path / "driver.so"
    subprocess.run(
        ["cc", "-shared", "-xc", "/dev/null", "-Wl,-soname,libze_loader.so.1", "-o", driver],
        check=True,
    )
    env = {"LD_PRELOAD": str(driver)}
    result = run(OPEN_MPI, 2, "legal repeated_sum", env=env)
    assert routes(result)["Allreduce"][0] == 0 and "--host-buffers" in result.stderr
    assert routes(run(OPEN_MPI, 2, "legal repeated_sum", "--host-buffers", env))["Allreduce"][0] > 0


def test_if_one_rank_cannot_start_fusecomm_all_go_without(programs, tmp_path):
    program = OPEN_MPI.build(HERE / "legal.c", programs)
    script = f"[ $OMPI_COMM_WORLD_RANK = 1 ] && export FUSECOMM_BACKEND=x; {program} constructors"
    result = OPEN_MPI.run(3, *under_fusecomm(), "sh", "-c", script, cwd=tmp_path)
    assert result.returncode == 0 and routes(result) == {}
    assert "runs without fusecomm: FUSECOMM_BACKEND is 'x'" in result.stderr


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("nft"), reason="needs root and nftables")
def test_behind_a_firewall_the_program_runs_without_fusecomm(programs, tmp_path):
    firewall = (
        "ip link set lo up && nft 'add table inet t; add chain inet t c "
        "{ type filter hook input priority 0; }; add rule inet t c tcp dport 20000-20009 drop'"
    )
    wrapper = ("unshare", "--net", "sh", "-c", firewall + ' && exec "$@"', "sh")
    script = (
        f"FUSECOMM_HOST=$OMPI_COMM_WORLD_RANK {OPEN_MPI.build(HERE / 'legal.c', programs)} fusion"
    )
    env = {"FUSECOMM_PORT_RANGE": "20000-20009", "FUSECOMM_TIMEOUT": "1"}
    mpi = dataclasses.replace(OPEN_MPI, wrapper=wrapper)
    result = mpi.run(2, *under_fusecomm(), "sh", "-c", script, cwd=tmp_path, env=env)
    assert result.returncode == 0 and "runs without fusecomm" in result.stderr, result.stderr


def test_the_installed_folder_may_have_a_space_in_its_name(programs, tmp_path):
    tree = shutil.copytree(Path(shutil.which("fusecomm")).parent.parent, tmp_path / "a b")
    program = OPEN_MPI.build(HERE / "legal.c", programs)
    words = [tree / "bin/fusecomm", *under_fusecomm()[1:], program, "fusion"]
    assert routes(OPEN_MPI.run(2, *words, cwd=tmp_path))["Iallreduce"][0] == 100


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ([], 2, "a program is required"),
        (["--", "no-such-program"], 2, "cannot run 'no-such-program'"),
        (["--route", "x", "--", "true"], 2, "fastest"),
        (["--", "sh", "-c", "exit 7"], 7, ""),
    ],
)
def test_the_command_reports_bad_usage_and_the_program_s_status(words, status, message):
    result = subprocess.run(["fusecomm", "mpi", *words], capture_output=True, text=True)
    assert result.returncode == status and message in result.stderr
