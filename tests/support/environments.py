"""The project's conda-forge environments, for the suites that run outside Bazel."""

import functools
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


@functools.cache
def environment(name, platform=""):
    script = f"source third_party/env/environment.sh; prepare_environment {name} {platform}"
    return Path(subprocess.check_output(["bash", "-c", script], cwd=ROOT, text=True).strip())
