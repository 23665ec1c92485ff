"""How long closing a communicator waits for its pending work."""

import math
import sys


def patience() -> float:
    """In seconds. A program that is failing must not wait for ranks that may be waiting for it."""
    error = sys.exc_info()[1]
    is_failing = error is not None and not (isinstance(error, SystemExit) and not error.code)
    has_failed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    return 1 if is_failing or has_failed else math.inf
