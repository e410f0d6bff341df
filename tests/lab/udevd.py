"""Start udevd with the control socket that systemd gives it on a node.

On a socket of its own, udevd asks for the sender's credentials only after it has accepted a connection.
It drops a command that arrives in between, and `udevadm control` still reports success.
"""

import os
import socket

DAEMON = "/usr/lib/systemd/systemd-udevd"
FIRST_PASSED_DESCRIPTOR = 3


def main():
    control = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    control.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, True)
    control.bind("/run/udev/control")
    control.listen()
    os.dup2(control.fileno(), FIRST_PASSED_DESCRIPTOR)
    os.set_inheritable(FIRST_PASSED_DESCRIPTOR, True)
    passed = {"LISTEN_PID": str(os.getpid()), "LISTEN_FDS": "1", "SYSTEMD_IGNORE_CHROOT": "1"}
    os.execve(DAEMON, [DAEMON, "--daemon"], os.environ | passed)


if __name__ == "__main__":
    main()
