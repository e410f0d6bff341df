"""Network addresses on the command line."""

from csi_driver.errors import ConfigError


def host_and_port(option: str, address: str, lowest_port: int = 1) -> tuple[str, int]:
    """An IPv6 host loses its brackets. The host may be empty."""
    host, colon, port = address.rpartition(":")
    if not (
        colon and port.isascii() and port.isdigit() and len(port) < 6 and lowest_port <= int(port) < 1 << 16
    ):
        raise ConfigError(f"{option} must be HOST:PORT, not {address[:80]!r}")
    return host.strip("[]"), int(port)
