"""Times all-reduces of NumPy arrays as harness.h does: time_arrays.py LIBRARY"""

import importlib
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

SECONDS_A_CASE = 0.02


def main() -> None:
    (library,) = sys.argv[1:]
    if library == "mpi4py":
        mpi = importlib.import_module("mpi4py.MPI")
        comm, in_place = mpi.COMM_WORLD, mpi.IN_PLACE
        all_reduce: Callable[[Any], object] = lambda array: comm.Allreduce(in_place, array)  # noqa: E731
    else:
        comm = importlib.import_module("fusecomm").Communicator()
        all_reduce = lambda array: comm.all_reduce(array)  # noqa: E731
    token = np.zeros(1, np.float32)

    def median_seconds(data: Any, calls: int) -> float:
        seconds = np.zeros((comm.size, calls))
        for call in range(calls):
            data.fill(1)
            all_reduce(token)
            start = time.perf_counter()
            all_reduce(data)
            seconds[comm.rank, call] = time.perf_counter() - start
        all_reduce(seconds)
        return float(np.median(seconds.max(axis=0)))

    for case in open(f"{os.environ['BENCHMARK_SCRATCH']}/cases.{comm.rank}"):  # noqa: SIM115
        _, _, memory, size, *_ = case.split(":")
        data = (comm.empty if memory == "bucket" else np.empty)(int(size) // 4, np.float32)
        calls = min(max(int(SECONDS_A_CASE / median_seconds(data, 3)), 5), 20_000)
        seconds = median_seconds(data, calls)
        if comm.rank == 0:
            print("timed", case.strip(), seconds * 1e6, flush=True)


if __name__ == "__main__":
    main()
