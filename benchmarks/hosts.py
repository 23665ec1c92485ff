"""Hosts on one machine: network namespaces joined by a bridge, perhaps with delay. Needs root."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path


def why_not() -> str | None:
    if not (shutil.which("ip") and shutil.which("nft")):
        return "network namespaces need iproute2 and nftables"
    name = f"fusecomm-{os.getpid()}-trial"
    if subprocess.run(["ip", "netns", "add", name], capture_output=True).returncode != 0:
        return "this user may not make network namespaces"
    subprocess.run(["ip", "netns", "delete", name], check=True)
    return None


class Hosts:
    """They reach only each other. A delay, each way on host 0's link, needs Debian's vde-switch
    and vde-wirefilter."""

    def __init__(self, count: int, delay_ms: float = 0) -> None:
        self._names = [f"fusecomm-{os.getpid()}-{host}" for host in [*range(count), "switch"]]
        self._delay_ms = delay_ms
        self._processes: list[subprocess.Popen[bytes]] = []
        self._folder = tempfile.TemporaryDirectory()

    @staticmethod
    def address(host: int) -> str:
        return f"10.77.0.{host + 1}"

    def namespace(self, host: int) -> str:
        return self._names[host]

    def ip(self, host: int, arguments: str) -> None:
        subprocess.run(["ip", "-n", self._names[host], *arguments.split()], check=True)

    def firewall(self, host: int, hook: str, rule: str) -> None:
        """Replaces the host's rules with one, which may be empty. Needs nftables."""
        chain = f"chain rules {{ type filter hook {hook} priority 0; {rule}\n}}"
        script = f"flush ruleset\ntable inet test {{\n{chain}\n}}\n"
        command = ["ip", "netns", "exec", self._names[host], "nft", "-f", "-"]
        subprocess.run(command, input=script, text=True, check=True)

    def start(
        self, host: int, command: list[str], variables: dict[str, str] | None = None
    ) -> "subprocess.Popen[bytes]":
        process = subprocess.Popen(
            ["ip", "netns", "exec", self._names[host], *command],
            env=os.environ | (variables or {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self._processes.append(process)
        return process

    def launch(
        self, ranks_on_each: list[int], command: list[str]
    ) -> "list[subprocess.Popen[bytes]]":
        places = [host for host, ranks in enumerate(ranks_on_each) for _ in range(ranks)]
        job = {
            "FUSECOMM_WORLD_SIZE": str(len(places)),
            "FUSECOMM_RENDEZVOUS": f"{self.address(0)}:29400",
        }
        return [
            self.start(host, command, job | {"FUSECOMM_RANK": str(rank)})
            for rank, host in enumerate(places)
        ]

    def limit_rate(self, rate: str) -> None:
        """Of what each host sends, as in "1gbit"."""
        shaping = f"qdisc add dev eth0 root tbf rate {rate} burst 256kb latency 20ms"
        for name in self._names[:-1]:
            subprocess.run(["tc", "-n", name, *shaping.split()], check=True)

    def await_links(self) -> None:
        """The kernel may take a second to report a link's carrier, and a bridge waits for that."""
        deadline = time.monotonic() + 5
        while time.monotonic() < deadline and any(
            " UP "
            not in subprocess.check_output(
                ["ip", "-n", name, "-brief", "link", "show", link], text=True
            )
            for host, own in enumerate(self._names[:-1])
            for name, link in ((own, "eth0"), (self._names[-1], f"port{host}"))
        ):
            time.sleep(0.02)

    def _delay_first_link(self) -> None:
        self.ip(-1, "link add near up type bridge")
        self.ip(-1, "link set port0 master near")
        for tap, bridge in (("inner", "near"), ("outer", "lan")):
            self.ip(-1, f"tuntap add {tap} mode tap")
            self.ip(-1, f"link set {tap} up master {bridge}")
        hub = Path(self._folder.name, "hub")
        self.start(-1, ["vde_switch", "--hub", "--tap", "inner", "--sock", str(hub)])
        deadline = time.monotonic() + 10
        while not (hub / "ctl").exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        self.start(-1, ["wirefilter", "-v", f"{hub}:tap://outer", "-d", str(self._delay_ms)])

    def __enter__(self) -> "Hosts":
        try:
            for name in self._names:
                subprocess.run(["ip", "netns", "add", name], check=True)
            self.ip(-1, "link add lan up type bridge")
            for host, name in enumerate(self._names[:-1]):
                self.ip(-1, f"link add port{host} up master lan type veth peer eth0 netns {name}")
                self.ip(host, f"address add {self.address(host)}/24 dev eth0")
                self.ip(host, "link set eth0 up")
                self.ip(host, "link set lo up")
            if self._delay_ms:
                self._delay_first_link()
            self.await_links()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        for name in self._names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)
        self._folder.cleanup()
