"""Whole jobs, rather than single calls. Each function runs its rounds and returns a table."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

from contestants import COMMON_ENVIRONMENT, FUSECOMM, ROOT
from hosts import Hosts, why_not
from int8 import int8_training, slow_link
from tables import cell, markdown

DELAY_MS = 10
OVER_TCP = {"FUSECOMM_BACKEND": "tcp"}


def run(arguments: str, *more: str, **variables: str) -> Any:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        environment = os.environ | COMMON_ENVIRONMENT | variables | {"BENCHMARK_SCRATCH": scratch}
        return json.loads(
            subprocess.check_output([FUSECOMM, *arguments.split(), *more], env=environment)
        )


def fusion(rounds: int) -> str:
    rows = []
    for flags in ("--ranks 2", "--ranks 8 --sharding 2 --steps 1"):
        runs = [
            run(f"sync --model gpt2-124m {flags} --json")
            for _ in range(rounds if "steps" not in flags else 1)
        ]
        for key in ("unfused", "unfused_in_bucket_memory", "fused"):
            if key in runs[0]:
                counts = [str(runs[0][key][name]) for name in ("collectives", "all_reduces")]
                rows.append(
                    [
                        f"`{flags}`, {key.replace('_', ' ')}",
                        *counts,
                        cell([each[key]["step_ms"] for each in runs]),
                    ]
                )
    return markdown(["gpt2-124m", "Collectives", "All-reduces", "Step, ms"], rows)


def memory(_: int) -> str:
    program = str(ROOT / "bazel-bin/benchmarks/sync_memory")
    rows = [
        [title, f"{run('run -n 2 --', program, *arguments):.1f}"]
        for title, arguments in (("In the buckets", []), ("In bound memory", ["bound"]))
    ]
    return markdown(["458 MiB of gradients", "MiB a rank beyond them"], rows)


def _sweep_row(title: str, report: Any) -> list[str]:
    *fixed, auto = report["sweep"]
    best = min(fixed, key=lambda row: row["exposed_ms"])
    default = next(row for row in fixed if row["bucket_size"] == 32 << 20)
    exposed = "{exposed_ms:.1f} ({exposed_ms_min:.1f} to {exposed_ms_max:.1f})".format_map
    return [
        title,
        exposed(default),
        f"{exposed(best)}, {best['bucket_size'] / 2**20:g} MiB",
        f"{exposed(auto)}, {auto['buckets']} buckets",
    ]


def _across(hosts: Hosts, arguments: str) -> Any:
    ranks = hosts.launch([1, 1], [FUSECOMM, *arguments.split(), "--json"])
    printed = [rank.communicate() for rank in ranks]
    if any(rank.returncode for rank in ranks):
        raise SystemExit(f"{arguments} failed: {printed}")
    return json.loads(printed[0][0])


def _delayed_hosts() -> Hosts:
    if reason := why_not():
        raise SystemExit(f"a delayed link cannot be made: {reason}")
    if not (shutil.which("vde_switch") and shutil.which("wirefilter")):
        raise SystemExit("a delayed link needs Debian's vde-switch and vde-wirefilter")
    return Hosts(2, DELAY_MS)


def tuning(rounds: int) -> str:
    sweep = f"sync --sweep --steps {rounds}"
    rows = [
        _sweep_row(
            "gpt2-124m, shared memory, backward 200 ms",
            run(f"{sweep} --model gpt2-124m --ranks 2 --backward-ms 200 --json"),
        )
    ]
    with _delayed_hosts() as hosts, tempfile.NamedTemporaryFile("w") as table:
        # A part of a model, since the link is slow.
        table.writelines(
            (ROOT / "tests/data/models/resnet50.tsv").read_text().splitlines(True)[:73]
        )
        table.flush()
        rows.append(
            _sweep_row(
                "resnet50 up to layer2, delayed link, backward 300 ms",
                _across(hosts, f"{sweep} --tensors {table.name} --backward-ms 300"),
            )
        )
    return markdown(["Exposed ms (least to most)", "32 MiB", "Best fixed size", "Auto"], rows)


def delayed_link(_: int) -> str:
    """One step of each, since the link is slow."""
    with _delayed_hosts() as hosts:
        small, large = (
            _across(hosts, f"bench all_reduce -b {size} -e {size} -n 2 -c 0")["rows"][0]
            for size in ("8", "16M")
        )
        link = f"--latency-us {small['time_us']:.0f} --bandwidth-gbs {large['algbw_gbs']:.3f}"
        rows = []
        for model in ("resnet50", "gpt2-124m"):
            measured = _across(hosts, f"sync --model {model} --steps 1")
            times = [measured[key]["step_ms"] for key in ("unfused", "fused")]
            predicted = [
                run(f"plan --model {model} --predict {link} --bucket-size {size} --json")[
                    "prediction"
                ]["ring"]["exposed_ms"]
                for size in ("1", "32M")
            ]
            rows.append(
                [
                    model,
                    *(f"{each:,.0f}" for each in times),
                    f"**{times[0] / times[1]:.2f}x**",
                    *(f"{each:,.0f}" for each in predicted),
                ]
            )
    header = ["Step, ms", "Unfused", "Fused", "Speed-up", "Model, unfused", "Model, fused"]
    return f"{markdown(header, rows)}\n\nThe model is `plan --predict {link}`, as measured."


def pipeline(rounds: int) -> str:
    flags = "--stages 4 --micro-batches 16 --chunks 2 --contiguous 8"
    flags += " --forward-ms 8 --backward-ms 16 --transfer-ms 4"
    report = run(f"pipeline {flags} --run --steps {rounds} --json")
    rows = [
        [
            ", ".join(f"{name} {'on' if mode[name] else 'off'}" for name in ("overlap", "batch")),
            f"{mode['measured_step_ms']:.0f}",
            f"{mode['step_ms']:.0f}",
            f"{mode['measured_step_ms'] / mode['step_ms'] - 1:+.1%}",
        ]
        for mode in report["modes"]
    ]
    table = markdown(["Step, ms", "Measured", "Simulated", "Difference"], rows)
    hidden = f"Overlap hides {report['steady_hidden']:.0%} of the steady phase's transfer time."
    return f"`pipeline {flags} --run`:\n\n{table}\n\n{hidden}"


def schedules(rounds: int) -> str:
    rows = []
    for name, chunks in (("afab", 1), ("1f1b", 1), ("1f1b", 2), ("zb-h1", 1), ("zb-v", 2)):
        flags = f"--schedule {name} --chunks {chunks}"
        times = f"--forward-ms {16 / chunks} --backward-ms {32 / chunks} --transfer-ms 1"
        report = run(
            f"pipeline --stages 4 --micro-batches 8 {flags} {times} --run --steps {rounds} --json"
        )
        mode = next(each for each in report["modes"] if each["overlap"] and not each["batch"])
        measured, simulated = mode["measured_step_ms"], mode["step_ms"]
        rows.append(
            [
                f"`{flags}`",
                f"{report['peak_activations'] / chunks:g}",
                f"{measured:.0f}",
                f"{simulated:.0f}",
                f"{measured / simulated - 1:+.1%}",
            ]
        )
    return markdown(["Step, ms", "Activations", "Measured", "Simulated", "Difference"], rows)


def torch_pipeline(_: int) -> str:
    """One run, in which the two take turns."""
    script = [sys.executable, str(ROOT / "benchmarks/time_pipeline.py")]
    rows = [
        [
            f"{title}, width {width}",
            *(f"{each:.0f}" for each in (alone, peer, own)),
            f"**{peer / own:.2f}x**",
        ]
        for width in (64, 192)
        for title, (own, peer, alone) in run("run -n 2 --no-bind --", *script, str(width)).items()
    ]
    return markdown(["Step, ms", "Compute alone", "PyTorch on Gloo", "fusecomm", "Speed-up"], rows)


def training(rounds: int) -> str:
    entries = {
        "DDP on Gloo": "gloo ddp",
        "DDP on Gloo, `gradient_as_bucket_view`": "gloo ddp-views",
        "DDP on fusecomm": "fusecomm ddp",
        "`DataParallel`, unfused": "fusecomm unfused",
        "`DataParallel`, fused": "fusecomm fused",
    }
    script = [sys.executable, str(ROOT / "benchmarks/time_training.py")]
    runs: dict[str, list[Any]] = {title: [] for title in entries}
    for _ in range(rounds):
        for title, arguments in entries.items():
            launch = "run -n 2 --no-bind --" if "gloo" in arguments else "run -n 2 --"
            runs[title].append(run(launch, *script, *arguments.split()))
    rows = []
    for title, results in runs.items():
        tokens, exposed, memory = (
            [each[key] for each in results] for key in ("tokens", "exposed_ms", "mib")
        )
        rows.append([title, cell(tokens), cell(exposed), f"{median(memory):,.0f}"])
    table = markdown(["", "Tokens/s", "Exposed sync, ms", "Peak memory a rank, MiB"], rows)
    share = median(each["bookkeeping"] for each in runs["`DataParallel`, fused"])
    return f"{table}\n\nAll of `DataParallel`'s checks and bookkeeping take {share:.1%} of a step."


def _unchanged_step(backend: str, wrapper: str, keeps_heap: bool) -> float:
    launch = [FUSECOMM, "run", "-n", "2", *["--no-bind"] * (backend == "gloo"), "--"]
    script = [sys.executable, str(ROOT / "benchmarks/time_unchanged.py"), backend, wrapper]
    variables = {k: v for k, v in COMMON_ENVIRONMENT.items() if keeps_heap or "MALLOC" not in k}
    return float(subprocess.check_output([*launch, *script], env=os.environ | variables))


def unchanged(rounds: int) -> str:
    wrappers = {
        "DDP": "ddp",
        "DDP, `gradient_as_bucket_view=True`": "ddp-views",
        "FSDP2": "fsdp2",
        "`DataParallel`": "fused",
    }
    added: dict[tuple[str, str, bool], list[float]] = defaultdict(list)
    for _ in range(rounds):
        bare = _unchanged_step("fusecomm", "none", keeps_heap=True)
        for entry in product(("gloo", "fusecomm"), wrappers.values(), (False, True)):
            if entry[:2] != ("gloo", "fused"):
                added[entry].append(_unchanged_step(*entry) - bare)
    rows = []
    for title, wrapper in wrappers.items():
        rows.append([title])
        for keeps_heap in (False, True):
            gloo, ours = (added[each, wrapper, keeps_heap] for each in ("gloo", "fusecomm"))
            ratio = f"**{median(gloo) / median(ours):.2f}x** ({cell(ours)})" if gloo else cell(ours)
            rows[-1] += [cell(gloo) if gloo else "", ratio]
    header = ["Added to a step, ms", "Gloo", "fusecomm", "Gloo, heap kept", "fusecomm, heap kept"]
    return markdown(header, rows)


def scale(rounds: int) -> str:
    rows = []
    for title, variables in (("shared memory", {}), ("TCP", OVER_TCP)):
        for ranks in (8, 64):
            runs = [
                run(f"bench all_reduce --ranks {ranks} -b 8 -e 8 -n 1 --json", **variables)
                for _ in range(rounds)
            ]
            peers = (
                f", each connected to at most {runs[0]['most_connections']}" if variables else ""
            )
            rows.append(
                [
                    f"Start-up, {title}, {ranks} ranks{peers}",
                    cell([each["startup_ms"] for each in runs]),
                ]
            )
    with tempfile.TemporaryDirectory() as folder:
        for tensors in (100_000, 1_000_000):
            table = Path(folder, "tensors.tsv")
            table.write_text(
                "name\tshape\n"
                + "".join(f"layers.{i}.weight\t{i % 999 + 1}x64\n" for i in range(tensors))
            )
            times = []
            for _ in range(rounds):
                start = time.perf_counter()
                subprocess.run(
                    [FUSECOMM, "plan", "--tensors", table], check=True, stdout=subprocess.DEVNULL
                )
                times.append((time.perf_counter() - start) * 1e3)
            rows.append(
                [f"`plan --tensors`, reading and planning {tensors:,} tensors", cell(times)]
            )
    return markdown(["", "ms"], rows)


JOBS: dict[str, Callable[[int], str]] = {
    job.__name__: job
    for job in (
        fusion,
        memory,
        training,
        unchanged,
        pipeline,
        schedules,
        torch_pipeline,
        scale,
        tuning,
        delayed_link,
        slow_link,
        int8_training,
    )
}
