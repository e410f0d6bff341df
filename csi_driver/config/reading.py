"""Reading and checking the file, with errors that name the key, and its JSON Schema."""

import re
from collections.abc import Callable, Iterable
from fractions import Fraction
from pathlib import Path
from typing import Any, TypeVar, get_args

import msgspec
from ruamel.yaml import YAML, events
from ruamel.yaml.error import YAMLError

from csi_driver import units
from csi_driver.config.settings import (
    LAYOUT_TYPES,
    Config,
    GroupSettings,
    Settings,
    StorageClass,
    TaggedDisks,
    Thin,
    Wipe,
)
from csi_driver.errors import ConfigError
from csi_driver.spelling import nearest
from csi_driver.units import Amount, Bytes, Percent, Seconds, parse_size

MAX_FILE_BYTES = 1 << 20
MAX_DEPTH = 16
MAX_VALUES = 100_000

_CLASS_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")
# The settings that are plain numbers, and how each may be written as a string.
_WHOLE, _DECIMAL = "[0-9]{1,9}", r"[0-9]{1,9}(\.[0-9]{1,9})?"
_NUMBERS = {
    "maxVolumes": _WHOLE,
    "copies": _WHOLE,
    "stripes": _WHOLE,
    "overprovision": _DECIMAL,
    "threshold": f"{_DECIMAL}( ?%)?",
}
_PARSERS: dict[type, Callable[[object], object]] = {
    Bytes: parse_size,
    Amount: units.parse_amount,
    Percent: units.parse_percent,
    Seconds: units.parse_duration,
}


def load(path: Path) -> Config:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_FILE_BYTES + 1)
        _check_limits(text)
        return _config(YAML(typ="safe", pure=True).load(text))
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from error
    # The parser lets ValueError, TypeError and KeyError out for bad dates, keys and tagged values.
    except (YAMLError, ConfigError, ValueError, TypeError, KeyError) as error:
        raise ConfigError(f"{path}: {error}") from error


def _check_limits(text: bytes) -> None:
    """Measure the document as it would be with its aliases written out, without building it."""
    if len(text) > MAX_FILE_BYTES:
        raise ConfigError(f"the file is larger than {MAX_FILE_BYTES} bytes")
    values = 0
    open_nodes: list[tuple[str | None, int]] = []
    anchored: dict[str | None, int] = {}
    for event in YAML(typ="safe", pure=True).parse(text):
        if isinstance(event, events.CollectionStartEvent):
            open_nodes.append((event.anchor, values))
        elif isinstance(event, events.CollectionEndEvent):
            anchor, before = open_nodes.pop()
            anchored[anchor] = values - before
        values += anchored.get(event.anchor, 1) if isinstance(event, events.AliasEvent) else 1
        if len(open_nodes) > MAX_DEPTH:
            raise ConfigError(f"the file nests deeper than {MAX_DEPTH} levels")
        if values > MAX_VALUES:
            raise ConfigError(f"the file holds more than {MAX_VALUES} values")


def _config(document: object) -> Config:
    top = _mapping(document, "the top level", Config)
    classes = _mapping(top.get("classes"), "classes")
    if not classes:
        raise ConfigError("classes: name at least one class")
    checked = {name: _checked_class(name, settings) for name, settings in classes.items()}
    config = _convert(top | {"classes": checked, "volumeGroups": {}}, Config, "")
    check_shares(config.classes)
    config = msgspec.structs.replace(config, volume_groups=_groups(top.get("volumeGroups", {}), config))
    if config.default_class is None:
        if len(classes) > 1:
            raise ConfigError(f"defaultClass is needed where there are several classes: {', '.join(classes)}")
        return msgspec.structs.replace(config, default_class=next(iter(classes)))
    _check_choice(config.default_class, classes, "defaultClass", "class")
    return config


def _checked_class(name: object, settings: object) -> dict[str, Any]:
    if not isinstance(name, str) or not _CLASS_NAME.fullmatch(name):
        raise ConfigError(
            f"classes: {name!r} is not a class name: a string of at most 63 letters, digits, '.', '_' "
            "and '-' that starts with a letter or digit"
        )
    where = f"classes.{name}"
    fields = _mapping(settings, where, StorageClass)
    layout = _checked_layout(fields.get("layout"), f"{where}.layout", LAYOUT_TYPES)
    if "wipe" in fields:
        _check_choice(fields["wipe"], get_args(Wipe), f"{where}.wipe", "value")
    fields = _with_numbers(fields) | {"layout": layout}
    checked = _convert(fields, StorageClass, f"{where}.")
    if checked.share == Percent(0):
        raise ConfigError(f"{where}.share: it must be above 0%")
    if checked.share and layout.get("size") is not None:
        raise ConfigError(f"{where}: share and layout.size exclude each other, since each sizes the pool")
    if "backing" in layout and not checked.share and layout.get("size") is None:
        raise ConfigError(
            f"{where}.layout.backing: it applies to a pool that the driver makes, so give a share or a size"
        )
    return fields


def _checked_layout(value: object, where: str, types: dict[str, type[Settings]]) -> dict[str, Any]:
    layout = _mapping(value, where)
    if "type" not in layout:
        for key in layout:
            _check_choice(key, ["type", *_keys(*types.values())], where, "key")
        raise ConfigError(f"{where}: type is needed, one of {', '.join(types)}")
    _check_choice(layout["type"], types, f"{where}.type", "layout type")
    for key in layout:
        _check_choice(
            key, ["type", *_keys(types[layout["type"]])], where, f"key for a {layout['type']} layout"
        )
    if "backing" in layout:
        thick = {name: settings for name, settings in types.items() if settings is not Thin}
        layout = layout | {"backing": _checked_layout(layout["backing"], f"{where}.backing", thick)}
    return _with_numbers(layout)


def _groups(value: object, config: Config) -> dict[str, GroupSettings]:
    groups: dict[str, GroupSettings] = {}
    named_in: dict[str, str] = {}
    used = dict.fromkeys(each.volume_group for each in config.classes.values())
    for name, fields in _mapping(value, "volumeGroups").items():
        _check_choice(name, used, "volumeGroups", "group, which no class has as its volumeGroup")
        where = f"volumeGroups.{name}"
        disks = _mapping(fields, where, GroupSettings).get("disks")
        for index, entry in enumerate(disks if isinstance(disks, list) else ()):
            if isinstance(entry, dict):
                _mapping(entry, f"{where}.disks[{index}]", TaggedDisks)
        groups[name] = _convert(fields, GroupSettings, f"{where}.")
        for key, patterns in (("disks", groups[name].patterns), ("standby", groups[name].standby)):
            for index, pattern in enumerate(patterns):
                if problem := pattern_problem(pattern):
                    raise ConfigError(f"{where}.{key}[{index}]: {pattern[:80]!r} {problem}")
        for index, pattern in enumerate(groups[name].patterns):
            if named_in.setdefault(pattern, name) != name:
                raise ConfigError(
                    f"{where}.disks[{index}]: {pattern[:80]!r} is also a disk of group {named_in[pattern]}"
                )
    return groups


def _with_numbers(fields: dict[str, Any]) -> dict[str, Any]:
    """Templates and `helm --set-string` put numbers in quotes, and some tools write 2 as 2.0."""
    numbers = {}
    for key in fields.keys() & _NUMBERS.keys():
        value = fields[key]
        if isinstance(value, str) and re.fullmatch(_NUMBERS[key], value):
            value = float(value.rstrip(" %"))
        numbers[key] = int(value) if isinstance(value, float) and value.is_integer() else value
    return fields | numbers


def _keys(*schemas: type[Settings]) -> list[str]:
    return list(dict.fromkeys(key for schema in schemas for key in schema.__struct_encode_fields__))


def _mapping(value: object, where: str, schema: type[Settings] | None = None) -> dict[Any, Any]:
    if not isinstance(value, dict):
        found = "nothing" if value is None else f"a {type(value).__name__}"
        raise ConfigError(f"{where}: expected a mapping, found {found}")
    if schema:
        for key in value:
            _check_choice(key, _keys(schema), where, "key")
    return value


def _check_choice(given: object, choices: Iterable[str], where: str, what: str) -> None:
    valid = list(choices)
    if given not in valid:
        text = str(given)[:80]
        meant = nearest(text, valid)
        raise ConfigError(
            f"{where}: unknown {what}: {text!r}; the nearest is {meant!r} (valid: {', '.join(valid)})"
        )


_T = TypeVar("_T")


def _convert(value: object, schema: type[_T], prefix: str) -> _T:
    try:
        return msgspec.convert(value, schema, dec_hook=lambda kind, given: _PARSERS[kind](given))
    except msgspec.ValidationError as error:
        problem, _, key = str(error).partition(" - at `$.")
        if "matching regex" in problem:
            problem = "LVM allows no such name: use ASCII letters, digits, '.', '_', '+' and '-'"
        raise ConfigError(f"{(prefix + key).rstrip('.`')}: {problem}") from error


def schema() -> dict[str, Any]:
    """The file's JSON Schema. `load` checks more, such as that defaultClass exists."""
    size, percent = units.QUANTITY.pattern, units.PERCENTAGE.pattern
    written: dict[type, dict[str, Any]] = {
        Bytes: {"type": ["string", "number"], "pattern": f"^ *{size} *$", "minimum": 0},
        Amount: {"type": ["string", "number"], "pattern": f"^ *({size}|{percent}) *$", "minimum": 0},
        Percent: {"type": "string", "pattern": f"^ *{percent} *$"},
        Seconds: {"type": "string", "pattern": f"^ *{units.DURATION.pattern} *$"},
    }
    text = msgspec.json.encode(msgspec.json.schema(Config, schema_hook=lambda kind: dict(written[kind])))
    result: dict[str, Any] = msgspec.json.decode(text.replace(rb"\\Z", b"$"))
    classes = result["$defs"]["Config"]["properties"]["classes"]
    classes |= {"minProperties": 1, "propertyNames": {"pattern": f"^{_CLASS_NAME.pattern}$"}}
    for definition in result["$defs"].values():
        for key, field in definition["properties"].items():
            if key in _NUMBERS:
                field |= {"type": [field["type"], "string"], "pattern": f"^{_NUMBERS[key]}$"}
    return result


def check_shares(classes: dict[str, StorageClass]) -> None:
    """Whether classes of different disk tags meet on a disk shows only on the node."""
    for name, each in classes.items():
        if each.share is None:
            continue
        beside = {other: it for other, it in classes.items() if it.volume_group == each.volume_group}
        shares = {
            o: it.share for o, it in beside.items() if it.share and it.disk_tag in (None, each.disk_tag)
        }
        if (total := sum((share.percent for share in shares.values()), Fraction())) > 100:
            raise ConfigError(
                f"classes.{name}.share: the shares of the same disks of group {each.volume_group} add up to "
                f"{Percent(total)}: {', '.join(f'{other} {share}' for other, share in shares.items())}"
            )
        for other, it in beside.items():
            if other != name and _pool(each) and _pool(it) == _pool(each):
                raise ConfigError(
                    f"classes.{other}.layout.pool: {_pool(it)} is made of the share of class {name}, and "
                    "serves no other class"
                )


def _pool(settings: StorageClass) -> str | None:
    return settings.layout.pool if isinstance(settings.layout, Thin) else None


def pattern_problem(pattern: str) -> str | None:
    """A glob has `*`, `?` and `[...]`. What only looks like one would match nothing, and say nothing."""
    for mistake, problem in (
        (r"^(?!/dev/[^/])", "is not a path below /dev/"),
        (r"[\s\x00-\x1f]", "has a space or a control character; give each disk as an item of its own"),
        (r",/", "has a comma between paths; give each disk as an item of its own"),
        (r"/\.\.?(/|$)|//|/$", "has an empty, `.` or `..` part"),
        (r"\*\*", "has `**`; name each directory, as in /dev/disk/by-id/nvme-*"),
        (r"[{}]", "has braces, which are not expanded; use [bc], or an item for each disk"),
        (r"\[[^]/]*(/|$)|\[!?]", "has a `[` that is empty or not closed"),
        (r"\[\^", "has `[^`; write `[!` for the characters that must not match"),
    ):
        if re.search(mistake, pattern):
            return problem
    return None
