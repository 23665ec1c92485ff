"""Runs PyTorch's own distributed_test.py for Gloo, as its package has it, with us in Gloo's place.

Usage: ./dev torch-suite [--ranks N] [--on-gloo] [WORD...]. Words choose tests by their names.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import unittest
from pathlib import Path

_WORDING = "It expects Gloo's words for a rank that misses monitored_barrier."
# The tests that pass on Gloo and fail here, and why.
DIFFERENCES = {
    "test_barrier_timeout_full_group": "It expects Gloo's words for a timeout.",
    "test_ddp_logging_data_cpu": "It expects DDP to log the number of Gloo's threads.",
    "test_monitored_barrier_gloo": _WORDING,
    "test_monitored_barrier_gloo_rank_0_timeout": _WORDING,
    "test_monitored_barrier_gloo_subgroup": _WORDING,
}


def load_tests(folder, words):
    import torch
    import torch._dynamo  # Each rank would take seconds to import it.
    import torch.distributed as dist
    from torch.testing._internal.distributed import distributed_test as suite

    class Test(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            # Spawned ranks would each import PyTorch again, for every test.
            self._start_processes(multiprocessing.get_context("fork").Process)

        def run_test(self, name, pipe):
            torch.set_num_threads(1)
            groups, destroy = {}, dist.destroy_process_group

            def count():
                for group in dist.distributed_c10d._world.pg_map:
                    groups[group.group_name] = counters_of(group)

            dist.destroy_process_group = lambda *group: (count(), destroy(*group))
            try:
                super().run_test(name, pipe)
            finally:
                count()
                Path(folder, f"{name}.{self.rank}.json").write_text(json.dumps(groups))

    names = unittest.defaultTestLoader.getTestCaseNames(Test)
    return {name: Test(name) for name in names if not words or any(w in name for w in words)}


def counters_of(group):
    """None for a group that is not ours."""
    if os.environ["FUSECOMM_REPLACE_GLOO"] == "0":
        return None
    import fusecomm.torch

    try:
        return fusecomm.torch.inspect(group).counters()
    except ValueError:
        return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--on-gloo", action="store_true", help="Gloo itself, for comparison")
    parser.add_argument("words", nargs="*")
    options = parser.parse_args()
    folder = tempfile.TemporaryDirectory()
    os.environ.update(
        BACKEND="gloo",
        WORLD_SIZE=str(options.ranks),
        TEMP_DIR=folder.name,
        GLOO_SOCKET_IFNAME="lo",
        FUSECOMM_REPLACE_GLOO=str(int(not options.on_gloo)),
    )
    passed, failed = [], []
    for name, test in load_tests(folder.name, options.words).items():
        test.run(result := unittest.TestResult())
        if not result.skipped:
            (passed if result.wasSuccessful() else failed).append(name)
        for _, report in result.errors + result.failures if name not in DIFFERENCES else ():
            print(f"== {name} failed\n{report}", flush=True)

    groups = [
        counters
        for path in Path(folder.name).glob("*.json")
        for counters in json.loads(path.read_text()).values()
    ]
    ours = [each for each in groups if each is not None]
    print(f"fusecomm had {len(ours)} of the ranks' {len(groups)} groups, and carried:")
    for counter in ("collectives", "collective_bytes", "messages", "message_bytes"):
        print(f"  {sum(each[counter] for each in ours):,} {counter.replace('_', ' ')}")
    for name in failed:
        print(f"{name}: {DIFFERENCES.get(name, 'NOT EXPECTED')}")
    print(f"{len(passed)} passed, {len(failed)} differ")
    is_carried = options.on_gloo or len(ours) == len(groups)
    return not (passed and is_carried and set(failed) <= DIFFERENCES.keys())


if __name__ == "__main__":
    sys.exit(main())
