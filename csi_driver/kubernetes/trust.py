"""Which certificates of an API server are accepted."""

import ssl


def accept_as_kubectl_does(trust: ssl.SSLContext) -> None:
    """Python 3.13 demands a key usage and key IDs, which the certificates of MicroK8s and of older EKS lack.
    The chain and the name are still checked."""
    trust.verify_flags &= ~ssl.VERIFY_X509_STRICT
