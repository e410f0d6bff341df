"""Booting the lab's kernel: User-mode Linux, or QEMU where that cannot run."""

import compileall
import functools
import itertools
import os
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CACHE = ROOT / ".lab"
# Sparse. Tests carve their disks out of it and never use a part twice.
DISK_BYTES = 2 << 40
MEMORY_MIB = 1536
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_PROCESSORS = itertools.cycle(sorted(os.sched_getaffinity(0)))


class UserModeLinux:
    disk = "/dev/ubda"
    modules = Path("/usr/lib/uml/modules")

    def command(self, init, disk):
        root = ["root=/dev/root", "rootfstype=hostfs", "rootflags=/", "ro"]
        console = ["con=null", "con0=null,fd:1", "quiet", "loglevel=2"]
        # The kernel and its processes take turns through ptrace, which is far quicker on one processor.
        kernel = ["taskset", "--cpu-list", str(next(_PROCESSORS)), "linux.uml"]
        return [*kernel, f"mem={MEMORY_MIB}M", *root, f"ubda={disk}", *console, f"init={init}"]


class Qemu:
    """Debian's ordinary kernel, unpacked into the cache and not installed, with a root over 9p."""

    disk = "/dev/vda"
    home = CACHE / "qemu"
    modules = home / "lib/modules"

    def __init__(self):
        subprocess.run([ROOT / "tests/lab/setup.sh", "qemu"], check=True)

    def command(self, init, disk):
        return [
            "qemu-system-x86_64",
            *("-accel", "tcg", "-m", str(MEMORY_MIB), "-no-reboot", "-nic", "none"),
            *("-display", "none", "-monitor", "none", "-serial", "stdio"),
            *("-kernel", str(self.home / "vmlinuz"), "-initrd", str(self.home / "initrd")),
            *("-append", f"console=ttyS0 quiet loglevel=2 panic=-1 LAB_INIT={init}"),
            *("-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"),
            *("-drive", f"file={disk},format=raw,if=virtio,discard=unmap"),
        ]


class Machine:
    """One disk, and any number of boots on it."""

    def __init__(self, kernel=None):
        self._kernel = kernel or choose_kernel()
        self._directory = tempfile.TemporaryDirectory(prefix="headroom-lab-")
        self._disk = Path(self._directory.name, "disk")
        self._process = None
        self.status = None
        with self._disk.open("wb") as file:
            file.truncate(DISK_BYTES)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cut_power()
        self._directory.cleanup()

    def run(self, command, seconds=3600):
        """Boot, and yield the command's lines of output. `status` is then its exit status, or None if it
        did not end. That is what the guest reports, as the kernel's own status means little."""
        marker = f"lab-{secrets.token_hex(8)}"
        init = Path(self._directory.name, "init")
        init.write_text(self._script(command, marker))
        init.chmod(0o755)
        self.status = None
        self._process = process = subprocess.Popen(
            self._kernel.command(init, self._disk),
            env=os.environ | {"TMPDIR": "/dev/shm", "HOME": self._directory.name},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
        watchdog = threading.Timer(seconds, self.cut_power)
        watchdog.start()
        boot = []
        try:
            for line in process.stdout:
                if f"{marker} begins" in line:
                    boot = None
                elif f"{marker} ends" in line:
                    self.status = int(line.split()[-1])
                    return
                elif boot is None:
                    yield line.rstrip("\n")
                else:
                    boot.append(line.rstrip("\n"))
            yield from boot or []
        finally:
            watchdog.cancel()
            self.cut_power()

    def cut_power(self):
        process, self._process = self._process, None
        if process:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _script(self, command, marker):
        environment = {
            "PATH": f"{Path(sys.executable).parent}:{CACHE / 'bin'}:{SYSTEM_PATH}",
            "LANG": "C.UTF-8",
            "PYTHONPATH": str(ROOT),
            "PYTHONUNBUFFERED": "1",
            "LAB_DISK": self._kernel.disk,
            "LAB_MODULES": str(self._kernel.modules),
        } | {key: value for key, value in os.environ.items() if key == "CI" or key.startswith("HEADROOM_")}
        lines = [
            "#!/bin/sh",
            *(f"export {key}={shlex.quote(value)}" for key, value in environment.items()),
            f"cd {shlex.quote(str(ROOT))}",
            ". tests/lab/init.sh",
            f"echo {marker} begins",
            f"{{ {shlex.join(command)}; echo {marker} ends $?; }} </dev/null 2>&1 | cat",
            "sleep 60",
        ]
        return "\n".join(lines) + "\n"


@functools.cache
def choose_kernel():
    # The guest cannot write bytecode, and compiles slowly.
    for package in ("csi_driver", "csi_proto", "tests"):
        compileall.compile_dir(ROOT / package, quiet=1)
    wanted = os.environ.get("HEADROOM_LAB_KERNEL")
    if wanted == "uml":
        return UserModeLinux()
    if wanted != "qemu" and shutil.which("linux.uml"):
        with Machine(UserModeLinux()) as machine:
            output = list(machine.run(["true"], seconds=60))
        if machine.status == 0:
            return UserModeLinux()
        print(*output[-5:], "User-mode Linux does not boot here, so the lab uses QEMU.", sep="\n")
    return Qemu()
