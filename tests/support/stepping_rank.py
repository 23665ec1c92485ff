"""A rank that sums and agrees step after step, shrinks after a loss and takes in joiners.

Usage: stepping_rank.py WAIT_SECONDS. It prints a line of JSON for each new communicator, and one
for the error that ends it. Every sum is checked.
"""

import ctypes
import json
import os
import sys
import time

import numpy as np

from c_abi import FLOAT32, SUM, library

VALUE = 1234.5


def report(**fields):
    print(json.dumps(fields), flush=True)


def check(status):
    if status != 0:
        report(error=library.fusecomm_last_error().decode())
        sys.exit(1)


def main(wait):
    comm, listener = ctypes.c_void_p(), ctypes.c_void_p()
    if "FUSECOMM_JOIN" in os.environ:
        check(library.fusecomm_comm_join(None, None, ctypes.byref(comm)))
    else:
        check(library.fusecomm_comm_create(None, ctypes.byref(comm)))
    if "FUSECOMM_SECRET" in os.environ:
        check(library.fusecomm_listener_create(None, ctypes.byref(listener)))
    reported = None
    while True:
        size, successor = library.fusecomm_comm_size(comm), ctypes.c_void_p()
        data = np.full(50_000, VALUE, "float32")
        where, count = ctypes.c_void_p(data.ctypes.data), ctypes.c_size_t(data.size)
        kind = FLOAT32, SUM
        summed = library.fusecomm_all_reduce(comm, where, where, count, *kind, None, None) == 0
        assert not summed or np.all(data == size * VALUE), "a wrong sum"
        if summed and reported is not comm:
            report(size=size, pid=os.getpid())
            reported = comm
        yes = ctypes.c_int(summed)
        check(library.fusecomm_comm_agree(comm, ctypes.byref(yes), wait, ctypes.byref(successor)))
        if not successor and listener:
            library.fusecomm_comm_grow(comm, listener, wait, ctypes.byref(successor))
        if successor:
            library.fusecomm_comm_destroy(comm)
            comm = successor
        time.sleep(0.01)


if __name__ == "__main__":
    main(ctypes.c_double(float(sys.argv[1])))
