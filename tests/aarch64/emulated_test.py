"""The tests of the kernels and the collectives, on an emulated aarch64."""

import subprocess
from pathlib import Path

import pytest


@pytest.mark.parametrize("test", ["memory:kernels_test", "backend:conformance_test"])
def test_it_passes_on_aarch64(test):
    subprocess.run([Path(__file__).with_name("run.sh"), f"//tests/comm/{test}"], check=True)
