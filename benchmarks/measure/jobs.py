"""The tables of whole jobs. Each function takes its budget in seconds, and returns raw data."""

import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from typing import Any

from measure.contestants import (
    FUSECOMM,
    ROOT,
    build_python_package,
    python_ranks,
)
from measure.links import delayed_link, slow_link
from measure.processes import KEEP_HEAP, Failed, output_of

OVER_TCP = {"FUSECOMM_BACKEND": "tcp"}


def _json(command: list[str], variables: dict[str, str] = KEEP_HEAP) -> Any:
    # Gloo prints lines of its own.
    return json.loads(output_of(command, variables).splitlines()[-1])


def _command(arguments: str, variables: dict[str, str] = KEEP_HEAP) -> Any:
    return json.loads(output_of([FUSECOMM, *arguments.split(), "--json"], variables))


def _rounds(seconds: float, most: int) -> Iterator[None]:
    """At least one. Another begins if it would end in time, were it as long as the last."""
    deadline = time.monotonic() + seconds
    for _ in range(most):
        start = time.monotonic()
        yield
        if 2 * time.monotonic() - start > deadline:
            return


def fusion(seconds: float) -> dict[str, Any]:
    runs = [_command("sync --model gpt2-124m --ranks 2") for _ in _rounds(seconds, 5)]
    return {
        key: {
            "collectives": runs[0][key]["collectives"],
            "step_ms": [run[key]["step_ms"] for run in runs],
        }
        for key in ("unfused", "unfused_in_bucket_memory", "fused")
    }


def memory(_: float) -> dict[str, float]:
    command = [FUSECOMM, "run", "-n", "2", "--", str(ROOT / "bazel-bin/benchmarks/sync_memory")]
    return {"In the buckets": _json(command), "In bound memory": _json([*command, "bound"])}


def checks(_: float) -> dict[str, float]:
    non_finite = python_ranks(2, "time_non_finite.py")
    return {
        "Finding a NaN, in buckets of 32 MiB": _json([*non_finite, "32"]),
        "Finding a NaN, in buckets of 1 MiB": _json([*non_finite, "1"]),
        "The check for drift": _json(python_ranks(2, "time_drift_check.py")),
    }


def pipeline(_: float) -> dict[str, Any]:
    flags = "--stages 4 --micro-batches 16 --chunks 2 --contiguous 8"
    flags += " --forward-ms 8 --backward-ms 16 --transfer-ms 4"
    report = _command(f"pipeline {flags} --run --steps 1")
    return {"flags": flags, "modes": report["modes"], "steady_hidden": report["steady_hidden"]}


def schedules(_: float) -> list[dict[str, Any]]:
    rows = []
    for name, chunks in (("afab", 1), ("1f1b", 1), ("1f1b", 2), ("zb-h1", 1), ("zb-v", 2)):
        flags = f"--stages 4 --micro-batches 8 --schedule {name} --chunks {chunks}"
        flags += f" --forward-ms {16 / chunks} --backward-ms {32 / chunks} --transfer-ms 1"
        report = _command(f"pipeline {flags} --run --steps 1")
        mode = next(each for each in report["modes"] if each["overlap"] and not each["batch"])
        activations = report["peak_activations"] / chunks
        rows.append({"schedule": name, "chunks": chunks, "activations": activations, **mode})
    return rows


def torch_pipeline(seconds: float) -> Any:
    return _json([*python_ranks(2, "time_pipeline.py", bind=False), str(seconds / 2)])


def _steps(backend: str, seconds: float, models: str, wrappers: str, keeps_heap: bool) -> Any:
    launch = python_ranks(2, "time_steps.py", bind=backend != "gloo")
    return _json(
        [*launch, backend, str(seconds), models, wrappers], KEEP_HEAP if keeps_heap else {}
    )


def data_parallel(seconds: float) -> Any:
    """The wrappers take turns in one process, since the machine's speed drifts."""
    wrappers = "none,ddp-views,bare-loop,fused"
    return _steps("fusecomm", seconds / 4, "linear,gpt,narrow", wrappers, True)


def unchanged(_: float) -> dict[str, Any]:
    """A process for each, since one model's heap would spare another its page faults."""
    steps: dict[str, Any] = defaultdict(dict)
    for wrapper, backend in product(("ddp", "ddp-views", "fsdp2"), ("gloo", "fusecomm")):
        steps[wrapper][backend] = _steps(backend, 1, "linear", wrapper, False)["linear"][wrapper]
    for wrapper, keeps_heap in (("fused", False), ("none", True)):
        steps |= _steps("fusecomm", 1, "linear", wrapper, keeps_heap)["linear"]
    return steps


def llama(seconds: float) -> dict[str, Any]:
    def decode(ranks: int, backend: str) -> Any:
        launch = python_ranks(ranks, "time_llama.py", bind=backend != "gloo")
        # Two threads in all, in either case.
        threads = {"OMP_NUM_THREADS": str(2 // ranks)}
        return _json([*launch, backend, str(seconds / 20)], KEEP_HEAP | threads)

    runs = {"alone": decode(1, "gloo"), "gloo": decode(2, "gloo")}
    runs["fusecomm"] = decode(2, "fusecomm")
    if len({str([model["tokens"] for model in run]) for run in runs.values()}) != 1:
        raise Failed(f"the decoded tokens differ: {runs}")
    return runs


def int8_training(_: float) -> dict[str, list[float]]:
    """Without shared memory, each rank is a host."""
    build_python_package()
    script = [sys.executable, str(ROOT / "examples/train_gpt.py")]
    flags = ["--dp", "2", "--micro-batch", "16", "--steps", "200", "--json", "--wire-dtype"]
    return {
        wire: [round(loss, 5) for loss in _json([*script, *flags, wire], OVER_TCP)["losses"]]
        for wire in ("float32", "int8")
    }


def recovery(_: float) -> Any:
    build_python_package()
    script = [sys.executable, str(ROOT / "benchmarks/time_recovery.py")]
    return _json([*script, "small", "1"], {"OMP_NUM_THREADS": "1"})


def scale(seconds: float) -> dict[str, list[float]]:
    milliseconds = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        table, tensors = Path(folder, "tensors.tsv"), 1_000_000
        lines = (f"layers.{i}.weight\t{i % 999 + 1}x64\n" for i in range(tensors))
        table.write_text("name\tshape\n" + "".join(lines))
        for _ in _rounds(seconds, 3):
            for (path, variables), ranks in product(
                (("shared memory", {}), ("TCP", OVER_TCP)), (8, 64)
            ):
                run = _command(f"bench all_reduce --ranks {ranks} -b 8 -e 8 -n 1", variables)
                title = f"Start-up of {ranks} ranks over {path}"
                if variables:
                    title += f", each connected to at most {run['most_connections']}"
                milliseconds[title].append(run["startup_ms"])
            start = time.perf_counter()
            plan = [FUSECOMM, "plan", "--tensors", str(table)]
            subprocess.run(plan, check=True, stdout=subprocess.DEVNULL)
            title = f"Reading and planning {tensors:,} tensors"
            milliseconds[title].append((time.perf_counter() - start) * 1e3)
    return milliseconds


# Each with the seconds that it may take, or that it takes if its work is fixed.
JOBS: dict[str, tuple[Callable[[float], Any], int]] = {
    "data_parallel": (data_parallel, 30),
    "unchanged": (unchanged, 45),
    "llama": (llama, 40),
    "fusion": (fusion, 10),
    "memory": (memory, 2),
    "checks": (checks, 10),
    "pipeline": (pipeline, 10),
    "schedules": (schedules, 20),
    "torch_pipeline": (torch_pipeline, 30),
    "slow_link": (slow_link, 25),
    "delayed_link": (delayed_link, 45),
    "int8_training": (int8_training, 55),
    "recovery": (recovery, 50),
    "scale": (scale, 8),
}
