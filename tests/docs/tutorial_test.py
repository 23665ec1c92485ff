"""Follows docs/tutorial.md with the installed product, and compares with the output it shows."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from benchmarks.hosts import Hosts

from network import needs_namespaces

PAGE = Path("docs/tutorial.md").read_text()


def blocks(kind):
    return re.findall(rf"^```{kind}\n(.*?)^```", PAGE, re.S | re.M)


(SCRIPT,) = blocks("python train.py")
(SHOWN,) = blocks("text")
CHECK, ON_ONE_HOST, MAKE_SECRET, SET_SECRET, ON_TWO_HOSTS = blocks("sh")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


def output_of(commands):
    return subprocess.check_output(["bash", "-ec", commands], text=True, timeout=200)


def losses_in(output):
    return [float(loss) for loss in re.findall(r"^step \d+: loss (.*)$", output, re.M)]


def ranks_and_bytes_after_training(output):
    assert losses_in(output) == pytest.approx(losses_in(SHOWN), abs=0.0015)
    return tuple(map(int, re.search(r"^ranks: (\d+);.* (\d+)$", output, re.M).groups()))


def test_the_check_of_the_installation():
    assert "1048576" in output_of(CHECK)


def test_one_host():
    runs = map(output_of, ON_ONE_HOST.splitlines())
    assert list(map(ranks_and_bytes_after_training, runs)) == [(1, 0), (2, 0)]


@needs_namespaces
def test_two_hosts_that_share_no_home(tmp_path):
    set_secret = SET_SECRET.replace("=SECRET", "=" + output_of(MAKE_SECRET).strip())
    commands = ON_TWO_HOSTS.replace("node0", Hosts.address(0)).splitlines()
    cache = os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    with Hosts(2) as hosts:
        launchers = [
            hosts.start(
                host,
                ["bash", "-ec", set_secret + command],
                {"HOME": str(tmp_path / f"home{host}"), "XDG_CACHE_HOME": cache},
            )
            for host, command in enumerate(commands)
        ]
        outputs = [launcher.communicate(timeout=200) for launcher in launchers]
    assert [launcher.returncode for launcher in launchers] == [0, 0], outputs
    ranks, sent = ranks_and_bytes_after_training(outputs[0][0].decode())
    assert ranks == 4
    assert sent > 0
