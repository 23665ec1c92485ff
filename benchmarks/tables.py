"""Markdown tables."""

import statistics


def cell(samples: list[float]) -> str:
    """The median, and half the distance between the quartiles."""
    median = statistics.median(samples)
    low, _, high = (
        statistics.quantiles(samples, method="inclusive") if len(samples) > 1 else samples * 3
    )
    digits = 2 if median < 10 else 1 if median < 100 else 0
    return f"{median:,.{digits}f} ±{(high - low) / 2 / median:.0%}"


def markdown(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
