"""Where in the script a commit was made."""

from collections.abc import Callable
from typing import NamedTuple

Stop = int | Callable[[], bool]


def never() -> bool:
    """The `stop` of a loop that a framework ends itself."""
    return False


class Call(NamedTuple):
    """Of steps(). After a restart it is known by its `stop` or by its number, since a script that
    resumes from a checkpoint makes fewer calls, and one with fewer ranks may have other stops."""

    stop: int | None  # None for a function.
    repeat: int  # How many had that `stop` before.
    number: int  # Since the function was last called.
    serial: int  # Since the job began, without the loops of frameworks.
    start: int

    def matches(self, other: "Call") -> bool:
        return self[:2] == other[:2] or self.number == other.number

    def goes_beyond(self, other: "Call") -> bool:
        return self.stop is not None and other.stop is not None and self.stop > other.stop


class End(NamedTuple):
    """Of a call, with what the code after it has found."""

    originals: list[int]  # The ranks' first numbers.
    has_stopped: bool  # The script has not left the loop by itself.
    variables: bytes


class Header(NamedTuple):
    """Of a commit."""

    call: Call
    step: int
    end: End | None = None
