"""./dev, with a stand-in for Bazel."""

import hashlib
import os
import subprocess
from pathlib import Path


def test_bazel_s_server_inherits_none_of_the_caller_s_pipes_or_locks(tmp_path):
    digest = hashlib.sha1(Path("third_party/env/build.yml").read_bytes()).hexdigest()[:8]
    home = tmp_path / f"fusecomm/build-{digest}"
    bazel = home / ".pixi/envs/default/bin/bazel-real"
    bazel.parent.mkdir(parents=True)
    bazel.write_text("#!/bin/sh\nls -l /proc/self/fd/\n")
    bazel.chmod(0o755)
    (home / "ready").touch()
    listing = subprocess.check_output(
        ["bash", "-c", f"./dev bazel info 9>{tmp_path}/held 63>{tmp_path}/held"],
        env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)},
        text=True,
    )
    assert " 1 -> pipe:" in listing and "/held" not in listing
