"""Puts a saved run's tables and pictures into a page."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from render import calls, jobs
from render.markdown import text

# Any other table of single calls is shown by size.
TABLES: dict[str, Callable[[Any], str]] = {
    "collectives": calls.by_collective,
    "offsets": calls.offsets,
    "latency": calls.latency,
    "tcp": functools.partial(calls.by_size, every_limit=True),
    "data_parallel": jobs.data_parallel,
    "unchanged": jobs.unchanged,
    "llama": jobs.llama,
    "fusion": jobs.fusion,
    "memory": jobs.memory,
    "checks": jobs.checks,
    "pipeline": jobs.pipeline,
    "schedules": jobs.schedules,
    "torch_pipeline": jobs.torch_pipeline,
    "slow_link": jobs.slow_link,
    "delayed_link": jobs.delayed_link,
    "int8_training": jobs.int8_training,
    "recovery": jobs.recovery,
    "scale": jobs.scale,
}
SECTION = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def machine(run: dict[str, Any]) -> str:
    about = {key: text(value) for key, value in run["machine"].items()}
    cores = "virtual cores" if run["machine"]["is_virtual"] else "cores"
    software = ", ".join(text(f"{name} {version}") for name, version in run["software"].items())
    minutes = sum(each["seconds"] for each in run["tables"].values()) / 60
    return (
        f"This run was made on {text(run['date'])}, and took {minutes:.1f} minutes. The machine "
        f"had {about['cores']} {cores} ({about['processor']}, family {about['family']}, model "
        f"{about['model']}), {about['memory_gib']} GiB of memory, Linux {about['linux']} and "
        f"{about['libc']}. The other software was {software}."
    )


def section(run: dict[str, Any], name: str, every_program: bool = False) -> str:
    if name == "machine":
        return machine(run)
    entry = run["tables"].get(name, {"skipped": "it was not asked for"})
    if "data" not in entry:
        return f"This was not measured: {text(entry.get('skipped', 'it failed'))}."
    data = entry["data"]
    summary = TABLES[name](data) if name in TABLES else calls.by_size(data)
    if every_program and "programs" in data:
        return "\n\n".join(dict.fromkeys([calls.every_program(data), summary]))
    return summary


def filled(page: str, run: dict[str, Any]) -> str:
    """The page, with each table between its <!-- name --> and <!-- end --> comments."""
    return SECTION.sub(lambda match: f"{match[1]}{section(run, match[2])}\n{match[3]}", page)


def write(run: dict[str, Any], page: Path) -> None:
    from render import pictures  # noqa: PLC0415 (matplotlib is slow to import)

    page.write_text(filled(page.read_text(), run))
    for name, draw, file in (
        ("all_reduce", pictures.all_reduce, "all_reduce.png"),
        ("int8_training", pictures.int8_training, "int8.png"),
    ):
        if data := run["tables"].get(name, {}).get("data"):
            draw(data).savefig(page.parent / file, dpi=100)
