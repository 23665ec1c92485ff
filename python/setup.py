"""Builds the library, the command and the native module into the wheel."""

import os
import re
import subprocess
import sys
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent.parent
HEADER = (ROOT / "capi/include/fusecomm/types.h").read_text()
# nanobind can use the stable ABI from Python 3.12 on. Before that, a wheel serves one release.
OLDER_PYTHON = f"3.{sys.version_info.minor}" if sys.version_info < (3, 12) else ""


class NativeDistribution(Distribution):  # type: ignore[misc]
    def has_ext_modules(self) -> bool:
        return True


class BuildNative(build_py):  # type: ignore[misc]
    def run(self) -> None:
        super().run()
        native = Path(self.build_lib).resolve() / "fusecomm/native"
        if getattr(self, "editable_mode", False):
            native = ROOT / "python/fusecomm/native"
        subprocess.run(
            [ROOT / "dev", "install", native],
            check=True,
            env=os.environ | {"FUSECOMM_PYTHON": OLDER_PYTHON},
        )
        subprocess.run([ROOT / "dev", "bazel", "shutdown"], check=True)


setup(
    version=re.findall(r'FUSECOMM_VERSION "(.+)"', HEADER)[0],
    distclass=NativeDistribution,
    cmdclass={"build_py": BuildNative},
    options={} if OLDER_PYTHON else {"bdist_wheel": {"py_limited_api": "cp312"}},
)
