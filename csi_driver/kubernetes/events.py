"""Events that `kubectl describe` shows for a pod or a claim."""

from datetime import UTC, datetime
from typing import Any


def warning(kind: str, key: tuple[str, str], uid: str, reason: str, message: str) -> dict[str, Any]:
    """An object has one such event, which each later one overwrites."""
    return _event(f"headroom.{uid}", "Warning", kind, key, uid, reason, message)


def change(
    kind: str, key: tuple[str, str], uid: str, reason: str, message: str, is_warning: bool
) -> dict[str, Any]:
    """An object has one such event for each reason, so sending it again adds none."""
    type_ = "Warning" if is_warning else "Normal"
    return _event(f"headroom.{uid}.{reason.lower()}", type_, kind, key, uid, reason, message)


def _event(
    own_name: str, type_: str, kind: str, key: tuple[str, str], uid: str, reason: str, message: str
) -> dict[str, Any]:
    namespace, name = key
    involved = {"apiVersion": "v1", "kind": kind, "namespace": namespace, "name": name, "uid": uid}
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": own_name, "namespace": namespace},
        "involvedObject": involved,
        "type": type_,
        "reason": reason,
        "message": message,
        "source": {"component": "headroom"},
        "firstTimestamp": now,
        "lastTimestamp": now,
    }


def path_of(event: dict[str, Any]) -> str:
    return "/api/v1/namespaces/{namespace}/events/{name}".format(**event["metadata"])
