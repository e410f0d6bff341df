"""A pod's claims, from as much of the pod as tells them."""

from dataclasses import dataclass

import msgspec

from csi_driver.kubernetes.ledger import cached


@dataclass(frozen=True)
class Pod:
    uid: str
    claims: tuple[cached.Key, ...]


class _Metadata(msgspec.Struct):
    name: str
    namespace: str
    uid: str


class _ClaimReference(msgspec.Struct, rename="camel"):
    claim_name: str


class _Volume(msgspec.Struct, rename="camel"):
    name: str
    persistent_volume_claim: _ClaimReference | None = None
    ephemeral: dict[str, object] | None = None


class _Spec(msgspec.Struct):
    volumes: list[_Volume] = []


class PodObject(msgspec.Struct):
    metadata: _Metadata
    spec: _Spec

    @property
    def pod(self) -> Pod:
        names = [
            each.persistent_volume_claim.claim_name
            if each.persistent_volume_claim
            else f"{self.metadata.name}-{each.name}"
            for each in self.spec.volumes
            if each.persistent_volume_claim or each.ephemeral is not None
        ]
        return Pod(self.metadata.uid, tuple((self.metadata.namespace, name) for name in names))
