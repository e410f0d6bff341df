"""The pods that have claims and no node yet."""

from csi_driver.kubernetes.ledger import cached
from csi_driver.kubernetes.ledger.cached import Key
from csi_driver.kubernetes.ledger.ledger import Changes


class WaitingPods:
    def __init__(self) -> None:
        self.is_behind = True
        self._claims: dict[Key, tuple[Key, ...]] = {}
        # By claim.
        self._users: dict[Key, dict[Key, tuple[Key, ...]]] = {}

    def update(self, kind: type[cached.Cached], changes: Changes, whole: bool = False) -> None:
        self.is_behind &= not whole
        for pod in [*self._claims, *changes] if whole else changes:
            for claim in self._claims.pop(pod, ()):
                del self._users[claim][pod]
                if not self._users[claim]:
                    del self._users[claim]
            if isinstance(entry := changes.get(pod), cached.Pod):
                self._claims[pod] = entry.claims
                for claim in entry.claims:
                    self._users.setdefault(claim, {})[pod] = entry.claims

    def fall_behind(self, kind: type[cached.Cached]) -> None:
        self.is_behind = True

    def uses(self, claim: Key) -> bool:
        return claim in self._users

    def claims_beside(self, claim: Key) -> list[tuple[Key, ...]]:
        """All the claims of each pod that uses this one. With no such pod, it stands alone."""
        return list(dict.fromkeys(self._users.get(claim, {}).values())) or [(claim,)]
