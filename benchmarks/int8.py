"""int8 between hosts: its speed on a slow link, and what it does to training."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from statistics import fmean

import contestants
from contestants import ROOT, Contestant
from hosts import Hosts, why_not
from suites import case, gpt2_buckets
from tables import markdown


def _on_hosts(contestant: Contestant, hosts: Hosts) -> Contestant:
    """Its launcher runs on the first host, and each rank on its own."""
    rank = "${FUSECOMM_RANK:-${OMPI_COMM_WORLD_RANK:-$PMI_RANK}}"
    enter = f'exec ip netns exec {hosts.namespace(0)[:-1]}{rank} "$@"'
    command = ["eth0" if word == "lo" else word for word in contestant.command]
    program = command.index("--") + 1 if "--" in command else len(command) - 1
    apart = [f"FUSECOMM_RENDEZVOUS={hosts.address(0)}:29400", "FUSECOMM_LOCAL_SIZE=1"]
    command[program:program] = ["env", *apart, "sh", "-c", enter, "sh"]
    devices = (
        "UCX_NET_DEVICES",
        "FI_TCP_IFACE",
        "GLOO_SOCKET_IFNAME",
        "PMIX_MCA_ptl_base_if_include",
    )
    return replace(
        contestant,
        command=["ip", "netns", "exec", hosts.namespace(0), *command],
        environment=contestant.environment | dict.fromkeys(devices, "eth0"),
    )


def slow_link(_: int) -> str:
    """One round, since the link's rate decides."""
    if reason := why_not():
        raise SystemExit(f"a slow link cannot be made: {reason}")
    open_mpi, *_others, mpich, gloo = contestants.tcp_peers()
    own, buckets = contestants.ours(tcp=True), gpt2_buckets()
    entries = {
        "Open MPI, float32": (open_mpi, "all_reduce"),
        "MPICH, float32": (mpich, "all_reduce"),
        "Gloo, float32": (gloo, "all_reduce"),
        "Gloo, DDP's float16 hook": (gloo, "float16_hook"),
        "fusecomm, float32, not encrypted": (
            contestants.ours(tcp=True, encrypt=False),
            "all_reduce",
        ),
        "fusecomm, float32": (own, "all_reduce"),
        "fusecomm, int8": (own, "int8_sync"),
    }
    with Hosts(2) as hosts:
        hosts.limit_rate("1gbit")
        times = {
            title: _on_hosts(contestant, hosts).time([case(buckets, name)])[0].microseconds / 1e3
            for title, (contestant, name) in entries.items()
        }
    rows = [
        [title, f"{time:,.0f}", f"**{time / times['fusecomm, int8']:.2f}x**"]
        for title, time in times.items()
    ]
    rows[-1][-1] = ""
    return markdown(["gpt2-124m at 1 Gbit/s", "Step, ms", "int8's speed-up"], rows)


def int8_training(_: int) -> str:
    """Also draws docs/int8.png. Without shared memory, each rank is a host."""
    from matplotlib.figure import Figure  # noqa: PLC0415 (only this needs it)

    script = [sys.executable, str(ROOT / "examples/train_gpt.py")]
    variables = os.environ | {"FUSECOMM_BACKEND": "tcp"}
    flags = ["--dp", "2", "--micro-batch", "16", "--steps", "300", "--json", "--wire-dtype"]
    losses = {
        wire: json.loads(subprocess.check_output([*script, *flags, wire], env=variables))["losses"]
        for wire in ("float32", "int8")
    }
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    for (wire, each), width in zip(losses.items(), (3, 1), strict=True):
        axes.plot(range(1, len(each) + 1), each, label=wire, linewidth=width)
    axes.set(xlabel="optimizer step", ylabel="loss (nats a byte)")
    axes.legend(frameon=False)
    figure.savefig(ROOT / "docs/int8.png", dpi=100)
    rows = []
    for title, count in (("The last step", 1), ("Mean of the last 20", 20)):
        exact, quantised = (fmean(each[-count:]) for each in losses.values())
        rows.append([title, f"{exact:.4f}", f"{quantised:.4f}", f"{quantised / exact - 1:+.2%}"])
    return markdown(["Loss", "float32", "int8", "Difference"], rows)
