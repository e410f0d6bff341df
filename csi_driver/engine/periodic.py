"""The loop of everything that looks at something again and again."""

import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

from csi_driver.errors import HeadroomError
from csi_driver.host.devices import printable
from csi_driver.node import Node
from csi_driver.waiting import backoff, in_thread

log = logging.getLogger(__name__)

# Waits for so many seconds, or less if there is news.
Sleep = Callable[[float], object]


@dataclass(frozen=True)
class Periodic:
    # For the log, which says that it cannot do this.
    what: str
    # Returns the seconds until the next look, or None if there is to be none.
    look: Callable[[], float | None]
    # It is entered before each look, so that news which comes meanwhile cuts the next sleep short.
    watch: Callable[[], AbstractContextManager[Sleep]] = lambda: nullcontext(time.sleep)
    # The first pause after a failure, and the longest.
    retry_seconds: tuple[float, float] = (2.0, 30.0)
    # For news that comes in bursts: given the processor's time that a look took, how long it then rests.
    rest_seconds: Callable[[float], float] = lambda _: 0

    def start(self, node: Node) -> None:
        """On a thread of its own, since any look may hang on a disk."""
        in_thread(partial(self.run, node))

    def run(self, node: Node) -> None:
        """Until the node stops. A failure is logged once for as long as it lasts."""
        failures, complaint = 0, ""
        while not node.jobs.stopping:
            with self.watch() as sleep:
                began = time.thread_time()
                try:
                    pause = self.look()
                    failures, complaint = 0, ""
                except Exception as error:
                    if str(error) != complaint:
                        is_bug = not isinstance(error, HeadroomError | OSError)
                        log.warning("cannot %s: %s", self.what, printable(str(error)), exc_info=is_bug)
                    failures, complaint = failures + 1, str(error)
                    pause = backoff(failures, *self.retry_seconds)
                if pause is None:
                    return
                time.sleep(rest := self.rest_seconds(time.thread_time() - began))
                sleep(max(0.0, pause - rest))
