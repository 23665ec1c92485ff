"""Where the installed library and its native module are."""

import ctypes
import sys
from pathlib import Path

NATIVE = Path(__file__).parent / "native"
LIBRARY = NATIVE / "lib/libfusecomm.so.0"

if not LIBRARY.exists():
    raise ImportError(f"{LIBRARY} is missing; use ./dev python, or install the package with pip")
# A process has one libgcc. conda's packages need their own, which is newer than the system's.
if (_runtime := Path(sys.base_prefix, "lib/libgcc_s.so.1")).exists():
    ctypes.CDLL(str(_runtime))
sys.modules["fusecomm"].__path__.append(str(NATIVE / "lib/fusecomm"))
