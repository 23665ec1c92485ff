"""An emulated machine, which shows what is right on hardware that we lack, but not how fast.

It runs Debian's kernel under QEMU, has no network card, and sees this machine's files read-only.
The software RoCE device rxe0 is on the interface net0, and net1 is there for a second one.
"""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

PACKAGES = "qemu-system-x86 busybox-static cpio kmod iproute2"
MODULES = ["virtio_pci", "9pnet_virtio", "9p", "dummy", "crc32_generic", "ib_uverbs", "rdma_rxe"]
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "fusecomm/rdma-kernel")

INIT = """#!/busybox sh
for module in /modules/*; do /busybox insmod "$module"; done
/busybox mount -t 9p -o ro,trans=virtio,cache=loose,msize=262144 files /root
for system in proc:proc sysfs:sys devtmpfs:dev tmpfs:run; do
  /busybox mount -t "${system%:*}" none "/root/${system#*:}"
done
/busybox cp /job /root/run/job
/busybox chroot /root /bin/bash /run/job
/busybox poweroff -f
"""

SET_UP = """
export PATH=/usr/bin:/usr/sbin HOME=/run TMPDIR=/run TEST_TMPDIR=/run
ulimit -l unlimited
ip link set lo up
for device in 0 1; do
  ip link add net$device up type dummy
  ip address add 10.7$((7 + device)).0.1/24 dev net$device
done
rdma link add rxe0 type rxe netdev net0
sleep 2
"""


def why_not():
    needed = ["qemu-system-x86_64", "busybox", "cpio", "depmod", "rdma", "apt-get"]
    return None if all(map(shutil.which, needed)) else f"it needs Debian's {PACKAGES}"


def _output(*command, **options):
    return subprocess.check_output(command, text=True, **options)


def _kernel():
    """The folder of an unpacked kernel package, and its version."""
    if not (CACHE / "ready").exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        meta = _output("apt-cache", "show", "linux-image-amd64")
        package = re.search(r"^Depends: (linux-image-\S+)", meta, re.MULTILINE)[1]
        _output("apt-get", "download", package, cwd=CACHE)
        (archive,) = CACHE.glob(f"{package}_*.deb")
        _output("dpkg-deb", "--extract", archive, CACHE)
        archive.unlink()
        if not (CACHE / "lib").exists():
            (CACHE / "lib").symlink_to("usr/lib")
        _output("depmod", "--basedir", CACHE, package.removeprefix("linux-image-"))
        (CACHE / "ready").write_text(package.removeprefix("linux-image-"))
    return CACHE, (CACHE / "ready").read_text()


def run(script, seconds, hardware=("-smp", "2", "-m", "4G")):
    """Whether the bash script succeeds there, and all that it prints. `hardware` is for QEMU."""
    kernel, version = _kernel()
    steps = _output("modprobe", "-d", kernel, "-S", version, "--show-depends", "--all", *MODULES)
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder, "tree")
        (tree / "modules").mkdir(parents=True)
        (tree / "root").mkdir()
        for number, module in enumerate(dict.fromkeys(re.findall(r"insmod (\S+)", steps))):
            shutil.copy(module, tree / f"modules/{number:03}.ko")
        shutil.copy(shutil.which("busybox"), tree)
        (tree / "init").write_text(INIT)
        (tree / "init").chmod(0o755)
        (tree / "job").write_text(
            f"{SET_UP}\nbash -ec {shlex.quote(script)} && echo IT SUCCEEDED\n"
        )
        _output("find . | cpio --quiet --create --format=newc >../initrd", shell=True, cwd=tree)
        command = ["qemu-system-x86_64", "-cpu", "max", *hardware, "-nic", "none"]
        command += ["-nographic", "-no-reboot", "-kernel", kernel / f"boot/vmlinuz-{version}"]
        command += ["-initrd", f"{folder}/initrd", "-append", "console=ttyS0 loglevel=1 panic=-1"]
        command += [
            "-virtfs",
            "local,path=/,mount_tag=files,security_model=none,readonly=on,multidevs=remap",
        ]
        printed = subprocess.run(
            ["timeout", str(seconds), *command], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
        ).stdout.decode(errors="replace")
    return "IT SUCCEEDED" in printed, printed
