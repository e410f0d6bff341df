"""The extender's metrics for Prometheus."""

from functools import partial

from prometheus_client import CollectorRegistry, Gauge, ProcessCollector, start_http_server

from csi_driver.addresses import host_and_port
from csi_driver.errors import ConfigError
from csi_driver.kubernetes.extender.extender import Extender


def serve(extender: Extender, address: str) -> None:
    host, port = host_and_port("--metrics-address", address)
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    text = "Objects of the API that the extender cannot read."
    gauge = Gauge("headroom_scheduler_unreadable_objects", text, ["kind"], registry=registry)
    for kind in extender.unreadable():
        gauge.labels(kind).set_function(partial(lambda kind: extender.unreadable()[kind], kind))
    try:
        start_http_server(port, host or "0.0.0.0", registry)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot listen on {address}: {error}") from error
