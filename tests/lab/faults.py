"""Faults at each program that the driver runs. Every program on PATH is shimmed, so none is listed here."""

import os
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from tests.lab.machine import SYSTEM_PATH
from tests.lab.setting import CACHE

CUT_COMMIT = CACHE / "bin/cut-commit.so"
# Shell builtins only, to keep it quick. The driver is its parent. Each line for an lvm shell counts as a
# program, under the name "shell COMMAND".
_SHIM = """#!/bin/sh
PATH={path}
program=${{0##*/}}
due() {{
    {{ read -r mode nth wanted <{home}/armed; }} 2>/dev/null || return 1
    echo "$1" >>{home}/trace
    [ "$1" = "$wanted" ] && [ ! -e {home}/fired ] || return 1
    while read -r seen; do [ "$seen" != "$1" ] || nth=$((nth - 1)); done <{home}/trace
    [ $nth -le 0 ] && : >{home}/fired
}}
if [ $program = lvm ] && [ $# = 0 ]; then
    set -f
    while read -r line; do
        due "shell ${{line%% *}}" && case $mode in
            fail) line="lvs an-injected-fault" ;;
            kill-before) kill -KILL $PPID 0 ;;
            kill-after) lvm $line >/dev/null; kill -KILL $PPID 0 ;;
            shell-dies-before) kill -KILL 0 ;;
            shell-dies-after) lvm $line >/dev/null; kill -KILL 0 ;;
            shell-hangs) echo $$ >{home}/hung; lvm $line >/dev/null; sleep 3600 ;;
        esac
        printf '%s\\n' "$line"
    done | lvm
    exit
fi
command=$program
case $program in lvm | dmsetup) command="$program $1" ;; esac
due "$command" || exec "$program" "$@"
[ $mode != kill-after ] || "$program" "$@"
[ $mode = fail ] || kill -KILL $PPID
echo "an injected fault" >&2
exit 5
"""
MODES = ("kill-before", "kill-after", "fail")
SHELL_MODES = ("shell-dies-before", "shell-dies-after", "shell-hangs")
# How many of these run varies: a shell or a report may be there already, and background work needs some.
READS = ("lvm fullreport", "lvm lvmconfig", "shell formats")
PATIENCE = ["--command-timeout", "15"]


def cut_at(commit, when="after"):
    """The variables that kill an lvm process just `after` or `before` this commit of its own, from 1."""
    return {"LD_PRELOAD": str(CUT_COMMIT), f"LAB_CUT_{when.upper()}_COMMIT": str(commit)}


class Fault(NamedTuple):
    mode: str
    nth: int
    command: str


class Injector:
    def __init__(self, home):
        self._home = home
        programs, shim = home / "bin", home / "shim"
        programs.mkdir(parents=True)
        shim.write_text(_SHIM.format(home=home, path=SYSTEM_PATH))
        shim.chmod(0o755)
        directories = (Path(each) for each in SYSTEM_PATH.split(":"))
        for name in {
            file.name for directory in directories if directory.is_dir() for file in directory.iterdir()
        }:
            os.link(shim, programs / name)
        self.environment = {"PATH": str(programs)}

    def arm(self, fault):
        """With no fault, only trace."""
        (self._home / "trace").write_text("")
        for mark in ("fired", "hung"):
            (self._home / mark).unlink(missing_ok=True)
        (self._home / "armed").write_text(" ".join(map(str, fault or ("trace", 0, "-"))) + "\n")

    def disarm(self):
        (self._home / "armed").unlink()

    @property
    def fired(self):
        return (self._home / "fired").exists()

    @property
    def hanging(self):
        """Whether the driver still waits for a shell that was made to hang."""
        hung = self._home / "hung"
        return hung.exists() and Path("/proc", hung.read_text().strip()).exists()

    def faults_in_trace(self):
        seen, faults = Counter(), []
        for command in (self._home / "trace").read_text().splitlines():
            seen[command] += 1
            modes = MODES + SHELL_MODES * command.startswith("shell ")
            faults += [Fault(mode, seen[command], command) for mode in modes]
        return faults


def to_try(found, of_the_shell=False):
    """A program that only reads changes nothing, so the kill after it also stands for the kill before it.

    Without HEADROOM_THOROUGH only a sample is tried: a kill after every third program that changes something,
    and with `of_the_shell` each fault of the shell at its first command.
    """
    changes = [fault for fault in found if fault.command not in READS]
    faults = [fault for fault in found if fault in changes or fault.mode in ("kill-after", "fail")]
    hangs = [fault for fault in faults if fault.mode == "shell-hangs"]
    faults = [fault for fault in faults if fault not in hangs[:-1]]
    if not os.environ.get("HEADROOM_THOROUGH"):
        faults = [fault for fault in changes if fault.mode == "kill-after"][::-3]
        if of_the_shell:
            faults += [fault for fault in changes if fault.mode in SHELL_MODES][: len(SHELL_MODES)]
    assert faults
    return faults
