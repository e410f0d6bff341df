"""Starts drivers by forking, because importing Python modules takes seconds in the lab.

It reads a line of JSON for each: arguments, environment and log file. It answers with the process ID.
"""

import json
import os
import signal
import sys

import csi_driver.cli.serve  # noqa: F401
from csi_driver.cli.main import main

# Each thread that waits for the interpreter's lock wakes this often. System calls are so slow in the lab
# that, at the driver's own interval, fifty such threads leave no time for the one that holds the lock.
sys.setswitchinterval(0.05)
sys.setswitchinterval = lambda seconds: None
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
for line in sys.stdin:
    arguments, environment, log = json.loads(line)
    if pid := os.fork():
        print(pid, flush=True)
        continue
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.environ.update(environment)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    main(arguments)
