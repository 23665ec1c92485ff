"""The tables of whole jobs, each from the data of the function of that name in measure/jobs.py."""

from statistics import fmean, geometric_mean, median
from typing import Any

from render.markdown import cell, number, ratio, table, text


def fusion(data: dict[str, Any]) -> str:
    rows = (
        [text(key).replace("_", " ").capitalize(), text(each["collectives"]), cell(each["step_ms"])]
        for key, each in data.items()
    )
    return table(["gpt2-124m", "Collectives", "Step, ms"], rows)


def memory(data: dict[str, float]) -> str:
    rows = ([text(title), f"{mib:.1f}"] for title, mib in data.items())
    return table(["458 MiB of gradients", "MiB a rank beyond them"], rows)


def checks(data: dict[str, float]) -> str:
    rows = ([text(title), f"{share:+.2%}"] for title, share in data.items())
    return table(["Check", "Added to a step"], rows)


def _against_simulation(mode: dict[str, Any]) -> list[str]:
    measured, simulated = mode["measured_step_ms"], mode["step_ms"]
    return [f"{measured:.0f}", f"{simulated:.0f}", f"{measured / simulated - 1:+.1%}"]


def pipeline(data: dict[str, Any]) -> str:
    rows = (
        [
            ", ".join(f"{name} {'on' if mode[name] else 'off'}" for name in ("overlap", "batch")),
            *_against_simulation(mode),
        ]
        for mode in data["modes"]
    )
    return (
        f"{table(['Step, ms', 'Measured', 'Simulated', 'Difference'], rows)}\n\n"
        f"Overlap hides {data['steady_hidden']:.0%} of the transfer time in the steady phase."
    )


def schedules(data: list[dict[str, Any]]) -> str:
    rows = (
        [text(row["schedule"]), text(row["chunks"]), f"{row['activations']:g}"]
        + _against_simulation(row)
        for row in data
    )
    header = ["Schedule", "Chunks", "Activations", "Measured step, ms", "Simulated", "Difference"]
    return table(header, rows)


def torch_pipeline(data: dict[str, Any]) -> str:
    rows = (
        [
            text(title),
            *(cell(steps[key]) for key in ("alone", "pytorch", "fusecomm")),
            ratio(median(steps["pytorch"]) / median(steps["fusecomm"])),
        ]
        for title, steps in data.items()
    )
    return table(["Step, ms", "Compute alone", "PyTorch on Gloo", "fusecomm", "Speed-up"], rows)


def data_parallel(data: dict[str, Any]) -> str:
    titles = {"linear": "Linear layers", "gpt": "GPT", "narrow": "Narrow GPT"}
    rows, shares = [], {}
    for model, steps in data.items():
        title = titles[model]
        ddp, loop, own = (
            [wrapped - bare for wrapped, bare in zip(steps[key], steps["none"], strict=True)]
            for key in ("ddp-views", "bare-loop", "fused")
        )
        if min(median(ddp), median(own)) > 0:
            shares[title] = median(own) / median(ddp)
        share = f"**{shares[title]:.0%}**" if title in shares else "lost in noise"
        rows.append([title, cell(steps["none"]), cell(ddp), cell(loop), cell(own), share])
    header = ["ms", "Bare step", "DDP with bucket views adds", "The bare loop adds"]
    header += ["`DataParallel` adds", "Share"]
    if not shares:
        return table(header, rows)
    worst = max(shares, key=shares.__getitem__)
    return (
        f"{table(header, rows)}\n\nThe share is **{geometric_mean(shares.values()):.0%}** in the "
        f"geometric mean, and at worst **{shares[worst]:.0%}** ({worst})."
    )


def unchanged(data: dict[str, Any]) -> str:
    titles = {"ddp": "DDP", "ddp-views": "DDP with bucket views", "fsdp2": "FSDP2"}

    def added(steps: list[float]) -> list[float]:
        return [step - median(data["none"]) for step in steps]

    rows = []
    for wrapper, title in titles.items():
        gloo, own = added(data[wrapper]["gloo"]), added(data[wrapper]["fusecomm"])
        speedup = ratio(median(gloo) / median(own)) if median(own) > 0 else "lost in noise"
        rows.append([title, cell(gloo), cell(own), speedup])
    rows.append(["`DataParallel`", "", cell(added(data["fused"]))])
    return table(["Added to a step, ms", "Gloo", "fusecomm", "Speed-up"], rows)


def llama(data: dict[str, Any]) -> str:
    rows = []
    for runs in zip(*(data[key] for key in ("alone", "gloo", "fusecomm")), strict=True):
        alone, gloo, own = (
            [len(run["tokens"]) * 1e3 / each for each in run["milliseconds"]] for run in runs
        )
        rows.append(
            [
                f"{runs[0]['parameters'] / 1e6:.0f} million parameters",
                *map(cell, (alone, gloo, own)),
                *(ratio(median(own) / median(other)) for other in (gloo, alone)),
            ]
        )
    header = ["Tokens a second", "One process", "Gloo", "fusecomm"]
    return table([*header, "Against Gloo", "Against one process"], rows)


def slow_link(data: dict[str, float]) -> str:
    int8 = data["fusecomm, int8"]
    rows = (
        [text(title), number(time / 1e3), "" if title.endswith("int8") else ratio(time / int8)]
        for title, time in data.items()
    )
    return table(["32 MiB at 1 Gbit/s", "ms", "int8's speed-up"], rows)


def delayed_link(data: dict[str, Any]) -> str:
    *fixed, auto = data["sweep"]
    default = next(row for row in fixed if row["bucket_size"] == 32 << 20)
    best = min(fixed, key=lambda row: row["exposed_ms"])
    entries = {
        "The default of 32 MiB": default,
        f"The best fixed size, {best['bucket_size'] / 2**20:g} MiB": best,
        "Tuned by fusecomm": auto,
    }
    unfused = data["unfused"]
    rows = [["No fusion", text(unfused["collectives"]), number(unfused["exposed_ms"])]]
    for title, row in entries.items():
        times = (number(row[f"exposed_ms{key}"]) for key in ("", "_min", "_max"))
        rows.append([title, text(row["buckets"]), "{} ({} to {})".format(*times)])
    return table(["Bucket size", "Collectives", "Exposed ms (least to most)"], rows)


def int8_training(data: dict[str, list[float]]) -> str:
    rows = []
    for title, count in (("The last step", 1), ("Mean of the last 20", 20)):
        exact, quantised = (fmean(data[wire][-count:]) for wire in ("float32", "int8"))
        rows.append([title, f"{exact:.4f}", f"{quantised:.4f}", f"{quantised / exact - 1:+.2%}"])
    return table(["Loss", "float32", "int8", "Difference"], rows)


def recovery(data: dict[str, Any]) -> str:
    rows = ([text(title), cell(seconds)] for title, seconds in data["seconds"].items())
    return (
        f"{table(['From a death to the next new step', 'Seconds'], rows)}\n\n"
        f"A step takes {data['step_ms']:.0f} ms, and there is a commit every "
        f"{data['commit_every']:d} steps. Without a fault, `steps()` changes the time of a step by "
        f"{data['added']:+.1%}, and the time inside it is {data['share_in_steps']:.1%} of a step. "
        f"The copies take {data['copies_mib']:.0f} MiB a rank, for {data['state_mib']:.0f} MiB of "
        "state."
    )


def scale(data: dict[str, list[float]]) -> str:
    return table(["Work", "ms"], ([text(title), cell(times)] for title, times in data.items()))
