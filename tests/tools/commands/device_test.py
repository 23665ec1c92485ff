"""The command on the doubles of CUDA and NCCL."""

import re
from pathlib import Path

import pytest

from command import report, run

DOUBLES = Path("tests/doubles/libgpu_doubles.so").absolute()
ON_DOUBLES = {"FUSECOMM_CUDA_LIBRARY": str(DOUBLES), "FUSECOMM_NCCL_LIBRARY": str(DOUBLES)}
pytestmark = pytest.mark.skipif(not DOUBLES.exists(), reason="the doubles need the CUDA toolkit")


@pytest.mark.parametrize(
    "flags", ["--ranks 3", "--ranks 4 --sharding 2", "--ranks 2 --bind --reproducible"]
)
def test_sync_and_bench_on_a_device(small_model, flags):
    result = report(f"sync {flags} --device cuda --steps 2 --tensors", small_model, env=ON_DOUBLES)
    assert result["verified"] and "nccl" in result["backend"]
    rows = report(
        "bench all_reduce --ranks 2 --device cuda -b 8 -e 64K -f 16 -n 2", env=ON_DOUBLES
    )["rows"]
    assert [row["wrong"] for row in rows] == [0] * 4


@pytest.mark.parametrize(
    "test",
    ["all_gather -m 2 -u 1 --overlap", "gatherv -z 3", "latency -z 2", "bandwidth -W 3 -C 1"],
)
def test_bench_gives_percentiles_on_a_device_only_when_asked(test):
    bench = f"bench {test} -g 2 --device cuda -b 1K -e 1K -n 3"
    (row,) = report(f"{bench} --percentiles", env=ON_DOUBLES)["rows"]
    assert row["wrong"] == 0 and 0 < row["median_us"] <= row["p99_us"]
    (row,) = report(bench, env=ON_DOUBLES)["rows"]
    assert row["wrong"] == 0 and (row["median_us"] is None) == ("-z" not in test)


def test_doctor_loads_the_kernels():
    assert report("doctor", env=ON_DOUBLES)["backends"]["nccl"]["available"]
    nccl = report("doctor", env=ON_DOUBLES | {"DOUBLES_CUDA_VERSION": "12010"})["backends"]["nccl"]
    if nccl["available"]:
        pytest.skip("the kernels are from an nvcc of CUDA 12")
    assert "a driver as new as their nvcc" in nccl["reason"]


def test_the_documented_proof_of_sharp_passes_on_two_nodes_of_h100s():
    page = Path("docs/sharp.md").read_text()
    recipe = re.search(r"^srun .* fusecomm (bench .* require)$", page, re.M)[1]
    shown = re.search(r"^# SHARP: (.*?) \(.*\)(.*)$", page, re.M)
    fabric = {"NCCL_NET_PLUGIN": str(DOUBLES), "DOUBLES_TOPOLOGY": "h100x8"}
    rank = f"FUSECOMM_HOST=$RANK exec fusecomm {recipe} -n 1 -w 0"
    printed = run("run -n 2 -- sh -c", rank, env=ON_DOUBLES | fabric).stdout
    assert shown[1] in printed and shown[2] in printed, printed
