"""Trains one LightGBM model on all ranks, through network.cc. It takes parameters as JSON:

fusecomm run -n 2 -- python train.py '{"tree_learner": "voting", "num_iterations": 50}'
"""

import contextlib
import ctypes
import json
import sys
from collections.abc import Iterator
from typing import Any

import lightgbm
import numpy as np
from lightgbm.basic import _LIB  # Its Python package does not wrap the call that we need.


@contextlib.contextmanager
def network() -> Iterator[tuple[int, int]]:
    """Inside this, LightGBM communicates through fusecomm. Gives the rank and the job's size."""
    library = ctypes.CDLL("./network.so")
    library.network_join.restype = ctypes.c_char_p
    rank, size = ctypes.c_int(), ctypes.c_int()
    init = _LIB.LGBM_NetworkInitWithFunctions
    if error := library.network_join(init, ctypes.byref(rank), ctypes.byref(size)):
        raise RuntimeError(error.decode())
    try:
        yield rank.value, size.value
    finally:
        _LIB.LGBM_NetworkFree()
        library.network_leave()


def rows_of(rank: int, rows: int = 5000, features: int = 50) -> lightgbm.Dataset:
    """Made-up data, which differs for each rank. Load this rank's share of yours here."""
    random = np.random.default_rng(rank)
    x = random.normal(size=(rows, features))
    y = x[:, 0] * x[:, 1] + np.sin(x[:, 2:10]).sum(axis=1) + random.normal(size=rows) > 0
    return lightgbm.Dataset(x, y)


def train(data: lightgbm.Dataset, size: int, **parameters: Any) -> lightgbm.Booster:
    # Without the parameter `machines`, LightGBM opens no sockets of its own.
    defaults = {"objective": "binary", "tree_learner": "data", "num_machines": size, "verbose": -1}
    return lightgbm.train(defaults | parameters, data)


if __name__ == "__main__":
    given = json.loads(sys.argv[1]) if sys.argv[1:] else {}
    with network() as (rank, size):
        model = train(rows_of(rank), size, **given)
    if rank == 0:
        model.save_model("model.txt")
        print(f"{size} ranks have trained {model.num_trees()} trees, which are in model.txt")
