"""Faults at each program that the driver runs. Every program on PATH is shimmed, so none is listed here."""

import os
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from tests.lab.machine import SYSTEM_PATH
from tests.lab.sample import one_of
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
[ $program != lvm ] ||
    export LD_PRELOAD={library} LAB_COMMIT_LOG={home}/trace LAB_CUT_COUNTDOWN={home}/countdown
if [ $program = lvm ] && [ $# = 0 ]; then
    set -f
    while read -r line; do
        case $line in {scrubs}) verb=scrub ;; *) verb=${{line%% *}} ;; esac
        due "shell $verb" && case $mode in
            fail) line="lvs an-injected-fault" ;;
            kill-before) kill -KILL $PPID 0 ;;
            kill-after) lvm $line >/dev/null; kill -KILL $PPID 0 ;;
            *cut-*) echo ${{mode##*-}} $PPID >{home}/countdown ;;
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
case $mode in *cut-*) echo ${{mode##*-}} $PPID >{home}/countdown; exec "$program" "$@" ;; esac
[ $mode != kill-after ] || "$program" "$@"
[ $mode = fail ] || kill -KILL $PPID
echo "an injected fault" >&2
exit 5
"""
MODES = ("kill-before", "kill-after", "fail")
SHELL_MODES = ("shell-dies-before", "shell-dies-after", "shell-hangs")
# How many of these run varies: a shell or a report may be there already, and background work needs some.
READS = ("lvm fullreport", "lvm lvmconfig", "shell formats", "lvm vgcfgbackup", "shell vgcfgbackup")
READS += ("shell scrub",)
_SCRUBS = "*--syncaction=* | *headroom.scrubbed=*"
_REPORTS = ("pvs", "vgs", "lvs")
# These commit once and suspend nothing, so the kill after them stands for a cut at their commit.
_TAGGING = ("lvchange", "vgchange", "pvchange")
THOROUGH = bool(os.environ.get("HEADROOM_THOROUGH"))
PATIENCE = ["--command-timeout", "15"]


def cut_at(commit, when="after"):
    """The variables that kill an lvm process just `after` or `before` this commit of its own, from 1."""
    return {"LD_PRELOAD": str(CUT_COMMIT), f"LAB_CUT_{when.upper()}_COMMIT": str(commit)}


class Countdown:
    """Kills a driver that has this `environment`, and its lvm, at a commit of whichever command."""

    def __init__(self, directory):
        self._file, self.cuts = directory / "countdown", 0
        self.environment = {"LD_PRELOAD": str(CUT_COMMIT), "LAB_CUT_COUNTDOWN": str(self._file)}

    def start(self, commits, pid):
        self._file.write_text(f"{commits} {pid}\n")

    def end(self, seconds):
        """It gets so much longer to run out."""
        deadline = time.monotonic() + seconds
        while self._file.exists() and time.monotonic() < deadline:
            time.sleep(0.1)
        self.cuts += not self._file.exists()
        self._file.unlink(missing_ok=True)


class Fault(NamedTuple):
    """The mode `cut-N` kills the driver and its lvm at that command's Nth commit. After `power-cut-N`, which
    does the same, the test reboots the node."""

    mode: str
    nth: int
    command: str

    @property
    def kind(self):
        return self.mode.rstrip("-0123456789")

    @property
    def kills(self):
        return self.kind in ("kill-before", "kill-after", "cut", "power-cut")


class Injector:
    def __init__(self, home, scrubs_vary=False):
        """The scrub that follows a growth may begin before the call has ended, or long after. With
        `scrubs_vary`, its commands are counted apart from the call's."""
        self._home, scrubs = home, _SCRUBS if scrubs_vary else "''"
        programs, shim = home / "bin", home / "shim"
        programs.mkdir(parents=True)
        shim.write_text(_SHIM.format(home=home, path=SYSTEM_PATH, library=CUT_COMMIT, scrubs=scrubs))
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
        if (self._home / "countdown").exists():  # The command had fewer commits this time.
            for mark in ("countdown", "fired"):
                (self._home / mark).unlink()

    @property
    def fired(self):
        return (self._home / "fired").exists()

    @property
    def hanging(self):
        """Whether the driver still waits for a shell that was made to hang."""
        hung = self._home / "hung"
        return hung.exists() and Path("/proc", hung.read_text().strip()).exists()

    def faults_in_trace(self):
        seen, commits, faults, change = Counter(), Counter(), [], None
        for command in (self._home / "trace").read_text().splitlines():
            if command == "commit":
                commits[change] += 1
                continue
            seen[command] += 1
            program, _, verb = command.partition(" ")
            if program in ("lvm", "shell") and command not in READS and verb not in _REPORTS:
                change = seen[command], command
            elif verb == "scrub":
                change = None
            modes = MODES + SHELL_MODES * (program == "shell")
            faults += [Fault(mode, seen[command], command) for mode in modes]
        for change, count in commits.items():
            if change and (count > 1 or not change[1].endswith(_TAGGING)):
                modes = (f"{kind}-{commit + 1}" for commit in range(count) for kind in ("cut", "power-cut"))
                faults += [Fault(mode, *change) for mode in modes]
        return faults


def to_try(found, kinds=None):
    """A program that only reads changes nothing, so the kill after it also stands for the kill before it.

    Without HEADROOM_THOROUGH one fault is tried, which kills the driver at a program that changes something.
    Which one depends on the turn. `kinds` names other faults to choose from.
    """
    changes = [fault for fault in found if fault.command not in READS]
    faults = [fault for fault in found if fault in changes or fault.mode in ("kill-after", "fail")]
    hangs = [fault for fault in faults if fault.mode == "shell-hangs"]
    faults = [fault for fault in faults if fault not in hangs[:-1]]
    if not THOROUGH:
        kinds = kinds or ("kill-after", "cut", "power-cut")
        faults = [one_of([fault for fault in faults if fault in changes and fault.kind in kinds])]
    assert faults
    return faults
