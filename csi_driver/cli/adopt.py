"""`headroom adopt`. The plan goes to standard error, so that the output can go straight to kubectl."""

import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import click
from ruamel.yaml import YAML

from csi_driver.cli import persistent_volumes, show
from csi_driver.errors import InvalidRequest
from csi_driver.metadata import RAW
from csi_driver.volumes import adoption
from csi_driver.volumes.adoption import Adoption, AdoptRequest
from csi_driver.writer import LvmWriter

_LABEL = "[a-z0-9]([a-z0-9-]*[a-z0-9])?"
_NAME = re.compile(rf"{_LABEL}(\.{_LABEL})*")
_NOT_APPLIED = "Nothing was changed. To do this, add --apply."


def run(
    config: Path | None, node_id: str, claim: str, undo: bool, apply: bool, as_json: bool, **given: Any
) -> None:
    namespace, _, claim_name = claim.partition("/")
    if claim and not (namespace and claim_name):
        raise click.BadParameter("it must be NAMESPACE/NAME", param_hint="--claim")
    if undo:
        return _undo(config, given["source"], apply, as_json)
    storage_class = given.pop("storage_class")
    request = AdoptRequest(namespace=namespace, claim=claim_name, **given)
    for option, value, most in (
        ("--name", request.name, 128),
        ("--claim", request.namespace, 63),
        ("--claim", request.claim, 253),
        ("--storage-class", storage_class, 253),
    ):
        if value and (len(value) > most or not _NAME.fullmatch(value)):
            raise InvalidRequest(
                f"{option}: {value[:80]!r} is not a Kubernetes name of at most {most} characters"
            )
    node = show.open_node(config, node_id)
    writer = LvmWriter(node)
    plan = adoption.plan(node, writer, request)
    volume = adoption.adopt(node, writer, plan) if apply or plan.done else None
    record = (volume or plan.volume).record
    named = persistent_volumes.storage_class_of(record.class_name) if storage_class is None else storage_class
    manifest = persistent_volumes.manifest(volume, node.node_label, named) if volume else None
    if as_json:
        show.print_json(
            {
                "applied": volume is not None,
                "id": volume.id if volume else None,
                "source": f"{plan.volume.vg.name}/{record.adopted}",
                "class": record.class_name,
                "size": plan.volume.size_bytes,
                "content": record.content or None,
                "node": node.node_label,
                "before": {"total": plan.before.total, "available": plan.before.available},
                "after": {"total": plan.after.total, "available": plan.after.available},
                "persistentVolume": manifest,
            }
        )
    elif volume is None:
        _say([*_steps(plan, node_id), _NOT_APPLIED])
    else:
        command = f"headroom adopt --undo {volume.id} --apply"
        _say([f"{request.source} is now {volume.id}. To give it back: {command}"])
        yaml = YAML()
        # Kubernetes reads YAML 1.1, where a claim named `no` must be quoted.
        yaml.version, yaml.width = (1, 1), 1 << 20
        yaml.dump(manifest, sys.stdout, transform=lambda text: text.removeprefix("%YAML 1.1\n"))


def _steps(plan: Adoption, node_id: str) -> Iterator[str]:
    record, lv, _ = plan.volume
    words = {"": "contents not looked at, as it is not active", RAW: "raw block"}
    facts = f"{lv.segment_type}, {show.size(lv.size_bytes)}, {words.get(record.content, record.content)}"
    yield f"{lv.full_name} ({facts}) matches class {record.class_name}."
    yield "It would be tagged and renamed, so that its former driver loses it. Its data is not touched."
    for what, before, after in (
        ("total", plan.before.total, plan.after.total),
        ("available", plan.before.available, plan.after.available),
    ):
        yield f"The class's {what} would go from {show.size(before)} to {show.size(after)}."
    if plan.after.obstacle:
        yield f"Nothing would be available: {plan.after.obstacle}."
    yield f"Its PersistentVolume would be printed, for the node {node_id}."


def _undo(config: Path | None, source: str, apply: bool, as_json: bool) -> None:
    node = show.open_node(config)
    lv, former = adoption.plan_undo(node, source)
    if apply:
        LvmWriter(node).disown(lv, former)
    restored = f"{lv.group}/{former}"
    if as_json:
        show.print_json({"applied": apply, "source": restored})
    elif apply:
        _say([f"{restored} is no longer Headroom's. Delete the PersistentVolume that adopt printed."])
    else:
        _say([f"{lv.full_name} would be {restored} again, without Headroom's tags.", _NOT_APPLIED])


def _say(lines: Iterable[str]) -> None:
    show.console(stderr=True).print(*map(show.text, lines), sep="\n")
