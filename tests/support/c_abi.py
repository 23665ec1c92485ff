"""The installed library, for ranks that call the C ABI as a C program would."""

import ctypes

from fusecomm._library import LIBRARY

FLOAT32, SUM = 0, 0
library = ctypes.CDLL(str(LIBRARY))
library.fusecomm_last_error.restype = ctypes.c_char_p
