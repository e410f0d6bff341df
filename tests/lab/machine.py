"""Booting the lab's kernel: User-mode Linux, or QEMU where that cannot run."""

import compileall
import contextlib
import functools
import os
import secrets
import select
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from tests.lab import confinement
from tests.lab.setting import CACHE, DISK_DIRECTORY, EXCHANGE, KERNEL, LAYERS, LVM, PROFILE, ROOT
from tests.lab.sparse import SparseDisk

MEMORY_MIB = 1536
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class UserModeLinux:
    """Debian testing's kernel can catch system calls with seccomp. That is much quicker than ptrace, which is
    all that Debian 13's has. It does not keep the guest's processes from the guest's kernel."""

    disk = "/dev/ubda"
    mount_exchange = ("-t", "hostfs", "-o", str(EXCHANGE), "none")

    def __init__(self):
        stable = KERNEL == "uml-stable"
        home = CACHE / "kernels" / ("trixie" if stable else "testing")
        self.modules = home / "usr/lib/uml/modules"
        self._program = [str(home / "usr/bin/linux.uml"), *["seccomp=auto"] * (not stable)]

    def command(self, init, disk):
        root = ["root=/dev/root", "rootfstype=hostfs", "rootflags=/", "ro"]
        console = ["con=null", "con0=null,fd:1", "quiet", "loglevel=2"]
        return [*self._program, f"mem={MEMORY_MIB}M", *root, f"ubda={disk}", *console, f"init={init}"]


class Qemu:
    """Debian's ordinary kernel, unpacked into the cache and not installed, with a root over 9p."""

    disk = "/dev/vda"
    home = CACHE / "qemu"
    modules = home / "lib/modules"
    mount_exchange = ("-t", "9p", "-o", "trans=virtio,version=9p2000.L", "exchange")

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
            *("-virtfs", f"local,path={EXCHANGE},mount_tag=exchange,security_model=none"),
            *("-drive", f"file={disk},format=raw,if=virtio,discard=unmap"),
        ]


class Machine:
    """One disk, and any number of boots on it."""

    def __init__(self, kernel=None, profile=PROFILE):
        self._kernel, self._profile = kernel or choose_kernel(), profile
        _prepare()
        self._resources = contextlib.ExitStack()
        enter = self._resources.enter_context
        self._directory = Path(enter(tempfile.TemporaryDirectory(prefix="headroom-lab-")))
        notes = Path(enter(tempfile.TemporaryDirectory(prefix="guest-", dir=EXCHANGE)))
        store = tempfile.TemporaryDirectory(prefix="headroom-lab-", dir=DISK_DIRECTORY or self._directory)
        self.disk = SparseDisk(Path(enter(store), "disk"), notes / "freed")
        self._processor = enter(confinement.quietest_processor())
        self._process = None
        self.status = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cut_power()
        self._resources.close()

    def run(self, command, seconds=3600):
        """Boot, and yield the command's lines of output. `status` is then its exit status, or None if it
        did not end. That is what the guest reports, as the kernel's own status means little."""
        marker = f"lab-{secrets.token_hex(8)}"
        init = self._directory / "init"
        init.write_text(self._script())
        init.chmod(0o755)
        (self._directory / "command").write_text(_marked(command, marker))
        self.status = None
        self._process = process = subprocess.Popen(
            confinement.confined(self._kernel.command(init, self.disk.path), self._processor),
            env=os.environ | {"TMPDIR": "/dev/shm", "HOME": str(self._directory)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
        watchdog = threading.Timer(seconds, self.cut_power)
        watchdog.start()
        self.disk.watch(self.cut_power)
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
            if self.disk.trouble:
                yield self.disk.trouble
        finally:
            watchdog.cancel()
            self.cut_power()
            self.disk.stop_watching()

    def cut_power(self):
        process, self._process = self._process, None
        if process:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            # The kernel's processes end a moment later. The last of them closes the pipe.
            closed = select.poll()
            closed.register(process.stdout, select.POLLHUP)
            closed.poll(30_000)

    def _script(self):
        inherited = {
            key: value for key, value in os.environ.items() if key.startswith("HEADROOM_") or key == "CI"
        }
        environment = inherited | {
            "PATH": f"{Path(sys.executable).parent}:{CACHE / 'bin'}:{SYSTEM_PATH}",
            "LANG": "C.UTF-8",
            "PYTHONPATH": str(ROOT),
            "PYTHONUNBUFFERED": "1",
            "LAB_DISK": self._kernel.disk,
            "LAB_FREED": str(self.disk.freed_file),
            "LAB_COMMAND": str(self._directory / "command"),
            "LAB_LAYERS": " ".join([*LAYERS, *["trixie-mdadm"] * (self._profile == "systemd")]),
            "HEADROOM_LAB_PROFILE": self._profile,
            "HEADROOM_LAB_LVM": LVM,
            "LAB_MODULES": str(self._kernel.modules),
        }
        exchange = shlex.join([*self._kernel.mount_exchange, str(EXCHANGE)])
        lines = [
            "#!/bin/sh",
            *(f"export {key}={shlex.quote(value)}" for key, value in environment.items()),
            f"cd {shlex.quote(str(ROOT))}",
            # hostfs takes its directory only through the older system call.
            f"LIBMOUNT_FORCE_MOUNT2=always mount -n {exchange}",
            ". tests/lab/init.sh",
        ]
        return "\n".join(lines) + "\n"


def _marked(command, marker):
    ran = f"{{ {shlex.join(command)}; echo {marker} ends $?; }} </dev/null 2>&1 | cat"
    return f"echo {marker} begins\n{ran}\nsleep 60\n"


@functools.cache
def _prepare():
    subprocess.run([ROOT / "tests/lab/setup.sh", "guest"], check=True)
    # The guest cannot write bytecode, and compiles slowly.
    for package in ("csi_driver", "csi_proto", "tests"):
        compileall.compile_dir(ROOT / package, quiet=1)


@functools.cache
def choose_kernel():
    if KERNEL == "uml":
        return UserModeLinux()
    if KERNEL != "qemu":
        with Machine(UserModeLinux(), "bare") as machine:
            output = list(machine.run(["true"], seconds=60))
        if machine.status == 0:
            return UserModeLinux()
        print(*output[-5:], "User-mode Linux does not boot here, so the lab uses QEMU.", sep="\n")
    return Qemu()
