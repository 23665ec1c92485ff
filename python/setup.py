"""Builds the library and the command into the wheel, which serves every Python 3."""

import re
import subprocess
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent.parent
HEADER = (ROOT / "capi/include/fusecomm/types.h").read_text()


class NativeDistribution(Distribution):  # type: ignore[misc]
    def has_ext_modules(self) -> bool:
        return True


class BuildNative(build_py):  # type: ignore[misc]
    def run(self) -> None:
        super().run()
        native = Path(self.build_lib).resolve() / "fusecomm/native"
        if getattr(self, "editable_mode", False):
            native = ROOT / "python/fusecomm/native"
        subprocess.run([ROOT / "dev", "install", native], check=True)
        subprocess.run([ROOT / "dev", "bazel", "shutdown"], check=True)


class WheelForAnyPython(bdist_wheel):  # type: ignore[misc]
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    version=re.findall(r'FUSECOMM_VERSION "(.+)"', HEADER)[0],
    distclass=NativeDistribution,
    cmdclass={"build_py": BuildNative, "bdist_wheel": WheelForAnyPython},
)
