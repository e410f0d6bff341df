"""Warnings that `kubectl describe` shows for a pod or a claim."""

from datetime import UTC, datetime
from typing import Any


def warning(kind: str, key: tuple[str, str], uid: str, reason: str, message: str) -> dict[str, Any]:
    """An object has one such event, which each later one overwrites."""
    namespace, name = key
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": f"headroom.{uid}", "namespace": namespace},
        "involvedObject": {
            "apiVersion": "v1",
            "kind": kind,
            "namespace": namespace,
            "name": name,
            "uid": uid,
        },
        "type": "Warning",
        "reason": reason,
        "message": message,
        "source": {"component": "headroom"},
        "firstTimestamp": now,
        "lastTimestamp": now,
    }


def path_of(event: dict[str, Any]) -> str:
    return "/api/v1/namespaces/{namespace}/events/{name}".format(**event["metadata"])
