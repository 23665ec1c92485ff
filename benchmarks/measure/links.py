"""Tables that need a slow or a distant link, which network namespaces stand in for."""

import json
import shutil
import tempfile
from dataclasses import replace
from typing import Any

from hosts import Hosts, why_not
from measure import contestants
from measure.contestants import FUSECOMM, ROOT, Contestant
from measure.processes import Failed, Running, Skipped
from measure.suites import MIB, Case

DELAY_MS = 10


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


def _hosts(delay_ms: int = 0) -> Hosts:
    if reason := why_not():
        raise Skipped(reason)
    if delay_ms and not (shutil.which("vde_switch") and shutil.which("wirefilter")):
        raise Skipped("a delayed link needs Debian's vde-switch and vde-wirefilter")
    return Hosts(2, delay_ms)


def slow_link(_: float) -> dict[str, float]:
    """Microseconds, of one round, since the link's rate decides."""
    peers = {peer.name: peer for peer in contestants.tcp_peers()}
    own = contestants.ours(tcp=True)
    entries = {
        "Open MPI, float32": (peers["Open MPI"], "all_reduce"),
        "MPICH, float32": (peers["MPICH"], "all_reduce"),
        "Gloo, float32": (peers["Gloo"], "all_reduce"),
        "Gloo, DDP's float16 hook": (peers["Gloo"], "float16_hook"),
        "fusecomm, float32, plain": (contestants.ours(tcp=True, encrypt=False), "all_reduce"),
        "fusecomm, float32": (own, "all_reduce"),
        "fusecomm, int8": (own, "int8_sync"),
    }
    with _hosts() as hosts:
        hosts.limit_rate("1gbit")
        times = {}
        for title, (contestant, name) in entries.items():
            with Running(_on_hosts(contestant, hosts)) as program:
                times[title] = program.time(str(Case(name, [32 * MIB])))[0]
        return times


def _across(hosts: Hosts, arguments: str) -> Any:
    ranks = hosts.launch([1, 1], [FUSECOMM, *arguments.split(), "--json"])
    printed = [rank.communicate(timeout=120) for rank in ranks]
    if any(rank.returncode for rank in ranks):
        raise Failed(f"{arguments} failed: {printed}")
    return json.loads(printed[0][0])


def delayed_link(_: float) -> dict[str, Any]:
    """ResNet-50 up to its layer2, since the link is slow."""
    with _hosts(DELAY_MS) as hosts, tempfile.NamedTemporaryFile("w") as table:
        table.writelines(
            (ROOT / "tests/data/models/resnet50.tsv").read_text().splitlines(True)[:73]
        )
        table.flush()
        sync = f"sync --tensors {table.name} --backward-ms 300 --steps 2"
        unfused = _across(hosts, sync)["unfused"]
        return {"unfused": unfused, "sweep": _across(hosts, f"{sync} --sweep")["sweep"]}
