"""A program that stays, and answers one line at a time, each under the deadline of any other program."""

import os
import re
import select
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import Future

from csi_driver.errors import Stalled, Unavailable
from csi_driver.host import options, programs
from csi_driver.waiting import in_thread

# A pipe takes so much in one piece. Half of a command could be another command.
MAX_LINE_BYTES = select.PIPE_BUF - 1


class Ended(Unavailable):
    """The program went away without answering."""


class Coprocess:
    def __init__(self, program: str, environment: programs.Environment) -> None:
        self._program = program
        self._process = subprocess.Popen(
            [programs.locate(program)],
            # Without a home it keeps no history.
            env=programs.environment_with({**environment, "HOME": None}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        assert self._process.stdin
        assert self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        self._poll = select.poll()
        self._poll.register(self._output, select.POLLIN)

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def ask(
        self, line: str, end: re.Pattern[bytes], late_seconds: float, hopeless: Callable[[int], bool]
    ) -> str:
        """The output, once `end` is found in it. After an error the program is not used again. While the
        answer is late, `hopeless` is asked with the program's ID whether to give up early."""
        command = programs.admitted((self._program, line))
        deadline, answer = time.monotonic() + options.current().command_timeout, b""
        try:
            self._input.write(f"{line}\n".encode())
            while not end.search(answer):
                while not self._poll.poll(max(0, min(late_seconds, deadline - time.monotonic())) * 1000):
                    if time.monotonic() >= deadline:
                        raise programs.abandon(command, self._process.pid, self.close())
                    if hopeless(self._process.pid):
                        self._process.kill()
                        self.close()
                        raise Stalled(f"{self._program} hangs on a disk")
                more = os.read(self._output.fileno(), 1 << 16)
                if not more:
                    raise BrokenPipeError
                answer += more
        except BrokenPipeError:
            self.close()
            raise Ended(f"{self._program} ended before it answered") from None
        return answer.decode(errors="replace")

    def close(self) -> Future[tuple[bytes, bytes]]:
        """End its input. The result comes when the program has ended."""
        return in_thread(self._process.communicate)
