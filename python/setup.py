"""Builds the library, the command and the native module into the wheel."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent.parent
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
        # packaging/release.sh builds its trees with other compilers.
        if tree := os.environ.get("FUSECOMM_INSTALLED_TREE"):
            shutil.rmtree(native, ignore_errors=True)
            shutil.copytree(tree, native, symlinks=True)
        else:
            environment = os.environ | {"FUSECOMM_PYTHON": OLDER_PYTHON}
            subprocess.run([ROOT / "dev", "install", native], check=True, env=environment)
            subprocess.run([ROOT / "dev", "bazel", "shutdown"], check=True)
        # A wheel has no symbolic links, and a linker script is smaller than a second copy.
        (native / "lib/libfusecomm.so").unlink()
        (native / "lib/libfusecomm.so").write_text("INPUT(libfusecomm.so.0)\n")


setup(
    version=subprocess.check_output([ROOT / "packaging/version.sh"], text=True).strip(),
    distclass=NativeDistribution,
    cmdclass={"build_py": BuildNative},
    options={} if OLDER_PYTHON else {"bdist_wheel": {"py_limited_api": "cp312"}},
)
