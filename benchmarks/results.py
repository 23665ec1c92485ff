"""The file in which a run of ./dev compare is saved.

It is a JSON object of `format`, `date`, `commit`, `machine`, `software` and `tables`. Each table
has the `seconds` that it took, and its raw `data`, or the reason why it was `skipped` or `failed`.

The data of a table of single calls has `rows`, each with a `group` and a `label`, and `programs`.
A program has a `role` and, for each row, its `samples`. A sample is the median microseconds of
one round's calls, followed by those of a bare barrier before and after them where that is known.
"""

import json
import re
from pathlib import Path
from typing import Any

FORMAT = 1
# Ours are compared with the best peer. The best limit is shown beside them, and the control is
# the first of ours again.
OURS, PEER, LIMIT, CONTROL = "ours", "peer", "limit", "control"

Sample = list[float]


def save(run: dict[str, Any], file: Path) -> None:
    text = json.dumps({"format": FORMAT, **run}, indent=1)
    # A line for each list of numbers, and then for each list of those.
    text = re.sub(r"\[\n[-+\d.e,\s]+\]", lambda match: "".join(match[0].split()), text)
    text = re.sub(r"\[\n(\s*\[[-+\d.e,]+\],?\n)+\s*\]", lambda m: "".join(m[0].split()), text)
    file.write_text(text + "\n")


def load(file: Path) -> dict[str, Any]:
    try:
        run = json.loads(file.read_text())
    except (OSError, ValueError) as error:
        raise SystemExit(f"cannot read {file}: {error}") from error
    if not isinstance(run, dict) or not {"format", "machine", "tables"} <= run.keys():
        raise SystemExit(f"{file} was not saved by ./dev compare")
    if run["format"] != FORMAT:
        raise SystemExit(f"{file} has format {run['format']}, but this reads format {FORMAT}")
    return run
