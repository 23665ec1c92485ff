"""The pictures, each from one table's data."""

from math import nan
from typing import Any

from matplotlib.figure import Figure

from render.calls import Calls
from results import LIMIT, OURS, PEER


def all_reduce(data: dict[str, Any]) -> Figure:
    calls = Calls(data)
    figure = Figure(figsize=(11, 4.4), layout="constrained")
    panels = figure.subplots(1, len(calls.groups), sharey=True, squeeze=False)[0]
    peers = calls.names(PEER)
    for axes, (group, rows) in zip(panels, calls.groups.items(), strict=True):
        sizes = [calls.bytes[row] for row in rows]
        for name, style in zip(calls.names(OURS), ("ko-", "ko--"), strict=True):
            speeds = [calls.speedup(name, row) for row in rows]
            axes.plot(sizes, speeds, style, label=name, linewidth=2.2, markersize=4)
        if calls.names(LIMIT):
            axes.plot(sizes, list(map(calls.limit, rows)), "k:", label="Bare loop")
        for name in peers:
            # There is a gap where a peer was timed only while the cores lay otherwise.
            speeds = [
                calls.speedup(name, row) if calls.usual_times(name, row) else nan for row in rows
            ]
            axes.plot(sizes, speeds, label=name, linewidth=1.1)
        axes.set(xscale="log", title=group)
        axes.set_xticks(sizes, [calls.labels[row] for row in rows], rotation=45, ha="right")
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    panels[0].set(ylim=(0, None), ylabel="Speed of all-reduce relative to the best peer")
    figure.legend(
        *panels[0].get_legend_handles_labels(),
        loc="outside right center",
        frameon=False,
        handlelength=4,
    )
    return figure


def int8_training(losses: dict[str, list[float]]) -> Figure:
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    for (wire, each), width in zip(losses.items(), (3, 1), strict=True):
        axes.plot(range(1, len(each) + 1), each, label=wire, linewidth=width)
    axes.set(xlabel="optimizer step", ylabel="loss (nats a byte)")
    axes.legend(frameon=False)
    return figure
