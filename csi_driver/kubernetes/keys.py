"""A process's keys for mutual TLS. They are never stored, and are trusted because its Lease shows them."""

import hashlib
import secrets
import time
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

RENEW_SECONDS = 86400.0
# A new key is shown for so long before it is used, and the old one for as long afterwards.
OVERLAP_SECONDS = 300.0
# Trust ends when a certificate leaves its Lease. Its dates are wide, so that no clock is in the way.
_VALID = timedelta(days=3650)


@dataclass(frozen=True)
class Key:
    # Both are PEM.
    certificate: str
    private: bytes

    def __repr__(self) -> str:
        return "Key()"


def host_name(holder: str) -> str:
    """The name in a holder's certificates. So one that shows another's certificate is still not believed."""
    return f"{hashlib.sha256(holder.encode()).hexdigest()[:32]}.headroom.invalid"


def new_key(holder: str) -> Key:
    private, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    # TLS looks a trusted certificate up by its subject, so no two may have the same.
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, secrets.token_hex(12))])
    certificate = (
        x509.CertificateBuilder(subject, subject, private.public_key(), x509.random_serial_number())
        .not_valid_before(now - _VALID)
        .not_valid_after(now + _VALID)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(host_name(holder))]), critical=False)
        .sign(private, hashes.SHA256())
    )
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return Key(
        certificate.public_bytes(pem).decode(),
        private.private_bytes(pem, pkcs8, serialization.NoEncryption()),
    )


class Keys:
    """Whoever writes the Lease calls `to_publish` and then `published`. Any thread may read `current`."""

    def __init__(self, holder: str) -> None:
        self._holder = holder
        self.current = self._newest = new_key(holder)
        self._made = time.monotonic()
        # During a renewal: the key that goes, and since when the Lease has shown the newest.
        self._former: Key | None = None
        self._shown: float | None = None

    def to_publish(self) -> tuple[str, ...]:
        now = time.monotonic()
        if self._former is None and now - self._made > RENEW_SECONDS:
            self._former, self._newest = self.current, new_key(self._holder)
            self._made, self._shown = now, None
        elif self._former and self._shown is not None and now - self._shown > OVERLAP_SECONDS:
            if self.current is self._newest:
                self._former = None
            self.current, self._shown = self._newest, now
        return tuple(each.certificate for each in (self._former, self._newest) if each)

    def published(self) -> None:
        if self._shown is None:
            self._shown = time.monotonic()
