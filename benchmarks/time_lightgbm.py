"""Times LightGBM's training on fusecomm and on its own sockets. Run it with a Python that has
LightGBM, in integrations/lightgbm, after compiling network.so there."""

import argparse
import importlib
import os
import statistics
import subprocess
import sys
import time
from typing import Any

# Rows on each rank, features, and the tree learner.
CASES = [(5000, 50, "data"), (5000, 500, "data"), (5000, 500, "voting"), (200_000, 50, "data")]
TREES = 50
# LightGBM's sockets listen on every interface, so the job gets a network of its own.
ISOLATED = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]


def time_case(library: str, rows: int, features: int, learner: str) -> None:
    sys.path.insert(0, os.getcwd())
    example: Any = importlib.import_module("train")
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    ends: list[float] = []

    def train(**more: Any) -> None:
        parameters = {"objective": "binary", "tree_learner": learner, "num_machines": size}
        parameters |= {"verbose": -1, "force_col_wise": True, **more}
        data = example.rows_of(rank, rows, features)
        note = [lambda _: ends.append(time.perf_counter())]
        example.lightgbm.train(parameters, data, TREES + 1, callbacks=note)

    if library == "fusecomm":
        with example.network():
            train()
    else:
        machines = [f"127.0.0.1:{12400 + each}" for each in range(size)]
        train(machines=machines, local_listen_port=12400 + rank)
    if rank == 0:
        os.write(1, f"\ntimed {(ends[-1] - ends[0]) / TREES}\n".encode())


def run_case(ranks: int, *case: object) -> float:
    command = [*ISOLATED, "fusecomm", "run", "-n", str(ranks), "--", sys.executable, __file__]
    output = subprocess.check_output([*command, "--case", *map(str, case)], text=True)
    return float(output.split("timed ")[1].split()[0])


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--case", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.case:
        library, rows, features, learner = options.case
        return time_case(library, int(rows), int(features), learner)

    print("| Rows on a rank | Features | Learner | Sockets, ms | fusecomm, ms | Ratio |")
    print("|---|---|---|---|---|---|")
    for case in CASES:
        rounds = [
            [run_case(options.ranks, library, *case) for library in ("sockets", "fusecomm")]
            for _ in range(options.rounds)
        ]
        theirs, ours = (statistics.median(times) * 1e3 for times in zip(*rounds, strict=True))
        print("", *case, f"{theirs:.2f}", f"{ours:.2f}", f"{theirs / ours:.2f}x |", sep=" | ")


if __name__ == "__main__":
    main()
