"""The build backend of the repository's root: setuptools, run in python/."""

import os
from pathlib import Path

from setuptools.build_meta import build_wheel, prepare_metadata_for_build_wheel

__all__ = ["build_wheel", "prepare_metadata_for_build_wheel"]

os.chdir(Path(__file__).resolve().parent.parent / "python")
