import json
import re
from xml.etree import ElementTree

import pytest

from command import refusal, report, run


def test_the_main_job():
    result = report("sync --model gpt2-124m --ranks 2 --steps 1")
    assert result["verified"] and result["backend"] == "shm"
    assert (result["fused"]["collectives"], result["unfused"]["collectives"]) == (13, 148)


@pytest.mark.parametrize(
    "flags",
    [
        "--ranks 3 --bind --bucket-size 100K",
        "--ranks 8 --sharding 2 --bucket-size 200K",
        "--ranks 3 --sharding 3 --whole-tensors",
        "--ranks 2 --wire-dtype bfloat16",
        "--ranks 2 --bucket-size auto --backward-ms 5 --sweep",
    ],
)
def test_sync_verifies_its_variants(small_model, flags):
    result = report(f"sync {flags} --steps 1 --tensors", small_model)
    assert result["verified"] and result["fused"]["collectives"] <= result["unfused"]["collectives"]
    assert "Verified" in run(f"sync {flags} --steps 1 --tensors", small_model).stdout


def test_sharp_without_a_gpu():
    absent = {"FUSECOMM_CUDA_LIBRARY": "absent.so"}
    bench = "bench all_reduce --ranks 2 -b 8 -e 8 --device cuda --sharp require"
    assert "no NVIDIA driver" in run(bench, status=1, env=absent).stderr
    doctor = report("doctor", env=absent)
    assert doctor["backends"]["shm"]["available"] and doctor["backends"]["ucx"]["transports"]
    assert not doctor["sharp"]["available"] and doctor["warnings"] == []


def test_doctor_says_where_the_key_comes_from_and_warns_of_what_is_unsafe(tmp_path):
    key, home = tmp_path / ".fusecomm/key", {"HOME": str(tmp_path)}
    assert report("doctor", env=home)["key"] == str(key) and not key.exists()
    key.parent.mkdir()
    key.write_text("7" * 64)
    key.chmod(0o644)
    assert f"chmod 600 {key}" in report("doctor", env=home)["warnings"][0]
    with_secret = report("doctor", env=home | {"FUSECOMM_SECRET": "x"})
    assert (with_secret["key"], with_secret["warnings"]) == ("FUSECOMM_SECRET", [])
    assert "FUSECOMM_ENCRYPT" in report("doctor", env={"FUSECOMM_ENCRYPT": "off"})["warnings"][0]


def test_grid_and_batch():
    grid = report("grid --tp 2 --dp 4 --pp 2 --sharding 2")
    assert (grid["dp"][0], grid["sharding"][0], grid["pp"][0]) == ([0, 2, 4, 6], [0, 2], [0, 8])
    assert report("batch --dp 8 --global-batch 512 --micro-batch 4")["accumulation"] == 16
    assert (
        "tokens / sequence length"
        in run("batch --dp 8 --global-batch-tokens 512Ki --seq-len 1024 --accumulation 4").stdout
    )


def test_pipeline_draws_a_self_contained_page(tmp_path):
    result = report(
        "pipeline --stages 4 --micro-batches 8 --chunks 2 --html", tmp_path / "out.html"
    )
    assert result["bubble_fraction"] == pytest.approx(3 / 16) and result["ranks"][0]["steps"][
        4
    ] == ["F", 0, 1]
    page = (tmp_path / "out.html").read_text()
    assert "src=" not in page and "href=" not in page and page.count("<svg") >= 4
    timeline, *_, chart = map(ElementTree.fromstring, re.findall("<svg.*?</svg>", page, re.DOTALL))
    assert {text.get("class") for text in timeline.iter("text")} == {None, "mid", "mid on-dark"}
    joined = [point for line in chart.iter("polyline") for point in line.get("points").split()]
    assert joined == [f"{dot.get('cx')},{dot.get('cy')}" for dot in chart.iter("circle")] != []


@pytest.mark.parametrize("schedule", ["zb-h1", "zb-v"])
def test_a_zero_bubble_pipeline_verifies_and_is_drawn(schedule, tmp_path):
    flags = f"--stages 3 --micro-batches 7 --schedule {schedule} --run --steps 1"
    flags += " --forward-ms 0.1 --backward-ms 0.2 --transfer-ms 0.1 --html"
    assert report(f"pipeline {flags}", tmp_path / "out.html")["verified"]
    assert "Weight gradient, micro-batch 6" in (tmp_path / "out.html").read_text()


def test_a_real_pipeline_verifies_and_traces_all_ranks(tmp_path):
    flags = "--stages 3 --micro-batches 7 --chunks 2 --run --steps 1"
    flags += " --forward-ms 0.1 --backward-ms 0.2 --transfer-ms 0.1"
    assert report(f"pipeline {flags}", env={"FUSECOMM_TRACE": str(tmp_path / "trace.json")})[
        "verified"
    ]
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    seen = {(event["pid"], event["cat"]) for event in events if event["ph"] == "X"}
    assert seen == {
        (rank, kind) for rank in range(3) for kind in ("collective", "message", "pipeline")
    }


def test_predictions_are_labelled_a_model():
    flags = "plan --model gpt2-124m --predict --hosts 16 --backward-ms 100"
    prediction = report(flags)["prediction"]
    assert prediction["sharp"]["communication_ms"] < prediction["ring"]["communication_ms"]
    assert "A model, not a measurement" in run(flags).stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("sync --model gpt5 --ranks 2", "gpt2-124m"),
        ("sync --model llama3-8b --ranks 200", "TiB of memory"),
        ("sync --model resnet50 --ranks 3 --sharding 2", "does not divide"),
        ("sync --model resnet50", "--ranks"),
        ("grid --tp 2 --dp 3 --pp 1 --sharding 2", "sharding 2"),
        ("batch --dp 8 --global-batch 100 --micro-batch 4", "96 or 128"),
        ("pipeline --stages 4 --micro-batches 9 --chunks 3 --contiguous 1", "would deadlock"),
        ("run -n 2 -- no-such-program", "not found"),
    ],
)
def test_bad_usage_names_the_cause(arguments, words):
    assert words in refusal(arguments)
