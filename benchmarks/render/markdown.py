"""Numbers and tables in Markdown."""

import re
import statistics
from collections.abc import Iterable


def text(words: object) -> str:
    """Words from a saved file, which must not become markup."""
    return re.sub(r"([\\`*|<>\[\]&!])", r"\\\1", " ".join(str(words).split()))


def number(value: float) -> str:
    digits = 2 if abs(value) < 10 else 1 if abs(value) < 100 else 0
    return f"{value:,.{digits}f}"


def cell(samples: list[float]) -> str:
    """The median, and half the distance between the quartiles."""
    median = statistics.median(samples)
    if len(samples) == 1 or median == 0:
        return number(median)
    low, _, high = statistics.quantiles(samples, method="inclusive")
    return f"{number(median)} ±{(high - low) / 2 / abs(median):.0%}"


def ratio(value: float) -> str:
    return f"**{value:.2f}x**"


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    padded = (row + [""] * (len(header) - len(row)) for row in rows)
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *padded]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
