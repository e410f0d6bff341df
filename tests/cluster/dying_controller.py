"""`python -m tests.cluster.dying_controller FILE`: the controller, killed as soon as it has made a write
that is not yet in the file. Started again and again, it is thus killed once after each of its writes."""

import os
import signal
import sys
from pathlib import Path

from csi_driver.cli.controller import run
from csi_driver.kubernetes.api import Api

_request = Api._request


async def _request_and_die(self, method, path, **options):
    answer = await _request(self, method, path, **options)
    # An event has the time in it.
    line = f"{method} {path} {'' if '/events/' in path else options.get('content')}\n"
    if method != "GET" and line not in (file := Path(sys.argv[1])).read_text():
        file.write_text(file.read_text() + line)
        os.kill(os.getpid(), signal.SIGKILL)
    return answer


if __name__ == "__main__":
    Api._request = _request_and_die
    run("headroom", "late")
