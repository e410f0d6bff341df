"""Where callers differ in what they can take, the answers that `headroom serve` was told to give."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    # csi-sanity 5.4 fails on a capability that it does not know. The calls are served either way.
    advertise_health: bool = False
    # Kubernetes refuses a restore that asks for less than the snapshot's size, as the source's request may.
    snapshot_size_as_requested: bool = False
