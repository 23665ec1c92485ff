"""Brings the tracebacks of failed ranks into the test's own failure."""

import contextlib
import traceback
from pathlib import Path


@contextlib.contextmanager
def reporting(folder, rank):
    try:
        yield
    except BaseException:
        Path(folder, f"traceback{rank}").write_text(traceback.format_exc())
        raise


def assert_all_passed(folder, statuses):
    """`statuses` has each rank's exit code, or None if it has not ended."""
    __tracebackhide__ = True
    reports = []
    for rank, status in statuses.items():
        if status != 0:
            path = Path(folder, f"traceback{rank}")
            fate = "did not finish" if status is None else f"ended with status {status}"
            reports.append(f"rank {rank} {fate}\n{path.read_text() if path.exists() else ''}")
    if reports:
        raise AssertionError("\n".join(reports))
