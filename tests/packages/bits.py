"""Prints a digest of every reduction's result. With an argument, it flushes subnormals to zero."""

import ctypes
import hashlib
import platform
import sys

import numpy as np

import fusecomm

# The byte of fenv_t that has the mode, and the bit that flushes.
FLUSH_TO_ZERO = {"x86_64": (29, 0x80), "aarch64": (3, 0x01)}


def flush_to_zero():
    libm, mode = ctypes.CDLL("libm.so.6"), (ctypes.c_uint8 * 64)()
    libm.fegetenv(mode)
    byte, bit = FLUSH_TO_ZERO[platform.machine()]
    mode[byte] |= bit
    libm.fesetenv(mode)
    assert (np.array([1], np.uint32).view(np.float32) * 2).view(np.uint32)[0] == 0


def values(random, dtype, count):
    """Any bits, and for floats also as many subnormals and as many numbers near one."""
    dtype = np.dtype(dtype)
    array = np.frombuffer(bytearray(random.bytes(count * dtype.itemsize)), dtype)
    if dtype.kind == "f":
        bits, fraction = array.view(f"u{dtype.itemsize}"), (1 << np.finfo(dtype).nmant) - 1
        bits[::3] &= fraction
        bits[1::3] = bits[1::3] & fraction | np.ones(1, dtype).view(bits.dtype)
    return array


def digest(array):
    # Which NaN an invalid operation gives is the processor's choice.
    if array.dtype.kind == "f":
        array.view(f"u{array.itemsize}")[np.isnan(array)] = 0x7FFF
    return hashlib.sha256(array.tobytes()).hexdigest()


if len(sys.argv) > 1:
    flush_to_zero()
with fusecomm.Communicator() as comm:
    random, lines = np.random.default_rng(comm.rank), []
    for dtype in ["float16", "float32", "float64", "int8", "uint8", "int32", "int64"]:
        for op in ["sum", "avg", "min", "max", "prod"]:
            for count in [7, 1001, 150_003]:
                array = values(random, dtype, count)
                comm.all_reduce(array, op)
                lines.append(f"{dtype} {op} {count} {digest(array)}")
    for options in [
        {},
        {"wire_dtype": "bfloat16"},
        {"wire_dtype": "float16"},
        {"wire_dtype": "int8"},
    ]:
        gradient = values(random, "float32", 30_001)
        gradient.view(np.uint32)[2::3] &= 0x87FFFFFF  # Finite, and small.
        sync = comm.sync({"weight": gradient}, **options)
        for step in range(2):
            sync.add("weight", gradient)
            sync.finish()
            lines.append(f"{options} {step} {digest(sync.gradients['weight'].copy())}")
    if comm.rank == 0:
        print("\n".join(lines))
