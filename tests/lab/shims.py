"""Stand between the driver and the real programs, to delay them, fail them or kill the driver."""

import os
import shutil

# Without arguments `lvm` is a shell. The script then runs before each line, with its words as arguments.
_EACH_LINE = """if [ $# = 0 ]; then
    set -f
    while read -r line; do set -- $line; {script}
    printf '%s\\n' "$line"; done | "$REAL"
    exit
fi
"""


def shim(rig, **scripts):
    """An environment in which each named program first runs a script. `$REAL` is the program itself."""
    directory = rig.directory / "shims"
    directory.mkdir(exist_ok=True)
    for program, script in scripts.items():
        file = directory / program
        shell = _EACH_LINE.format(script=script) if program == "lvm" else ""
        file.write_text(f'#!/bin/sh\nREAL={shutil.which(program)}\n{shell}{script}\nexec "$REAL" "$@"\n')
        file.chmod(0o755)
    return {"PATH": f"{directory}:{os.environ['PATH']}"}


class Gate:
    """Holds a program up, once it is reached, until the test opens it."""

    def __init__(self, rig, name="gate"):
        self._closed, self._reached = (rig.directory / f"{name}.{state}" for state in ("closed", "reached"))
        self.script = (
            f"if [ -e {self._closed} ]; then : >{self._reached}; "
            f"while [ -e {self._closed} ]; do sleep 0.3; done; fi"
        )

    def close(self):
        self._reached.unlink(missing_ok=True)
        self._closed.touch()

    def open(self):
        self._closed.unlink()

    def reached(self):
        return self._reached.exists()
