"""What can go wrong, by kind. `rpc` maps each kind to a status code."""


class HeadroomError(Exception):
    """An error whose text is meant for the user."""


class ConfigError(HeadroomError):
    """The configuration file or the command line cannot be used."""


class InvalidRequest(HeadroomError):
    """The request is wrong whatever the state of the node."""


class NotFound(HeadroomError):
    """No such volume or snapshot is here."""


class Conflict(HeadroomError):
    """The name or path is taken by something other than what was asked for."""


class Exhausted(HeadroomError):
    """This node cannot hold what was asked for. Another may."""


class OutOfRange(HeadroomError):
    """No size that can be granted lies in the requested range."""


class Busy(HeadroomError):
    """Other work is in the way, and the same call will do better later."""


class WrongState(HeadroomError):
    """Going on could harm data. Something else has to change first."""


class Unavailable(HeadroomError):
    """A disk, group or program does not answer."""


class Stalled(Unavailable):
    """LVM hung on some disk before it began on its group. Another try goes around that disk."""


class ProgramFailed(HeadroomError):
    """A program ended with an error. Its arguments are left out, as they may hold mount flags."""

    def __init__(self, program: str, status: int, stderr: str) -> None:
        super().__init__(f"{program} ended with status {status}: {' '.join(stderr.split())}")
        self.status = status
        self.stderr = stderr


class NoExtents(ProgramFailed):
    """LVM found too few free extents. If the driver had counted them, someone else took them since."""
