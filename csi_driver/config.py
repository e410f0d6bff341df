"""The configuration file: its schema, and reading it with errors that name the key."""

import re
from collections.abc import Iterable
from fractions import Fraction
from math import ceil
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args

import msgspec
from msgspec import Meta
from ruamel.yaml import YAML, events
from ruamel.yaml.error import YAMLError

from csi_driver.errors import ConfigError
from csi_driver.spelling import nearest

MAX_FILE_BYTES = 1 << 20
MAX_DEPTH = 16
MAX_VALUES = 100_000

_CLASS_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")
_NUMBER = r"\+?([0-9]{1,20}\.?[0-9]{0,20}|\.[0-9]{1,20})"
# A Kubernetes quantity, or a size as the tables print it. The chart's schema has the same pattern.
_QUANTITY = re.compile(_NUMBER + r"(?:[ \xa0]*(?:([KMGTPEkmgtpe][Ii])[Bb]?|([kMGTPE])|B)|[eE]([0-9]{1,2}))?")
# To LVM and to many people these are powers of 1024, and to others powers of 1000.
_AMBIGUOUS_QUANTITY = re.compile(_NUMBER + r"\s*([KMGTPE])B?", re.IGNORECASE)
_PREFIXES = "KMGTPE"
# The settings that are plain numbers, and how each may be written as a string.
_WHOLE, _DECIMAL = "[0-9]{1,9}", r"[0-9]{1,9}(\.[0-9]{1,9})?"
_NUMBERS = {
    "maxVolumes": _WHOLE,
    "copies": _WHOLE,
    "stripes": _WHOLE,
    "overprovision": _DECIMAL,
    "threshold": f"{_DECIMAL}( ?%)?",
}


class Bytes(int):
    """A size, written as a Kubernetes quantity or as plain bytes."""


def _default(size: int) -> Bytes:
    """Through a factory, since msgspec cannot put a value of our own type into a schema."""
    field: Bytes = msgspec.field(default_factory=lambda: Bytes(size))
    return field


LvmName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9+_][A-Za-z0-9+_.-]*\Z", max_length=127)]
LvmTag = Annotated[str, Meta(pattern=r"^[A-Za-z0-9._+/=!:&#-]+\Z", max_length=1024)]
Wipe = Literal["zero", "discard", "none"]


class _Settings(msgspec.Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    pass


class Linear(_Settings, frozen=True, tag="linear"):
    pass


class Raid1(_Settings, frozen=True, tag="raid1"):
    copies: Annotated[int, Meta(ge=2, le=10)]


class Stripes(_Settings, frozen=True):
    """What the striped layouts share. Each narrows `stripes` to what LVM can build."""

    stripes: int
    stripe_size: Bytes = _default(64 << 10)

    def __post_init__(self) -> None:
        if not 4 << 10 <= self.stripe_size <= 1 << 30 or self.stripe_size.bit_count() != 1:
            raise ValueError("stripeSize must be a power of two from 4Ki to 1Gi")


class Striped(Stripes, frozen=True, tag="striped"):
    stripes: Annotated[int, Meta(ge=2, le=128)]


class Raid10(Stripes, frozen=True, tag="raid10"):
    stripes: Annotated[int, Meta(ge=2, le=32)]


class Raid5(Stripes, frozen=True, tag="raid5"):
    stripes: Annotated[int, Meta(ge=2, le=63)]


class Raid6(Stripes, frozen=True, tag="raid6"):
    stripes: Annotated[int, Meta(ge=3, le=62)]


class Thin(_Settings, frozen=True, tag="thin"):
    pool: LvmName
    overprovision: Annotated[float, Meta(ge=1, le=1000)] = 1.0
    size: Bytes | None = None
    threshold: Annotated[float, Meta(gt=0, le=100)] = 90.0

    def __post_init__(self) -> None:
        if self.size == 0:
            raise ValueError("size must be above zero")


LayoutSettings = Linear | Striped | Raid1 | Raid10 | Raid5 | Raid6 | Thin
LAYOUT_TYPES: dict[str, type[_Settings]] = {
    settings.__struct_config__.tag: settings for settings in get_args(LayoutSettings)
}


class StorageClass(_Settings, frozen=True):
    volume_group: LvmName
    layout: LayoutSettings
    max_volumes: Annotated[int, Meta(ge=1, le=1_000_000)] = 128
    spare: Bytes = _default(0)
    quota: Bytes | None = None
    disk_tag: LvmTag | None = None
    wipe: Wipe = "zero"


class Config(_Settings, frozen=True):
    classes: dict[str, StorageClass]
    default_class: str | None = None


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
    config = _convert(top | {"classes": checked}, Config, "")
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
    layout = _mapping(fields.get("layout"), f"{where}.layout")
    if "type" not in layout:
        for key in layout:
            _check_choice(key, ["type", *_keys(*LAYOUT_TYPES.values())], f"{where}.layout", "key")
        raise ConfigError(f"{where}.layout: type is needed, one of {', '.join(LAYOUT_TYPES)}")
    _check_choice(layout["type"], LAYOUT_TYPES, f"{where}.layout.type", "layout type")
    for key in layout:
        valid = ["type", *_keys(LAYOUT_TYPES[layout["type"]])]
        _check_choice(key, valid, f"{where}.layout", f"key for a {layout['type']} layout")
    if "wipe" in fields:
        _check_choice(fields["wipe"], get_args(Wipe), f"{where}.wipe", "value")
    fields = _with_numbers(fields) | {"layout": _with_numbers(layout)}
    _convert(fields, StorageClass, f"{where}.")
    return fields


def _with_numbers(fields: dict[str, Any]) -> dict[str, Any]:
    """Templates and `helm --set-string` put numbers in quotes, and some tools write 2 as 2.0."""
    numbers = {}
    for key in fields.keys() & _NUMBERS.keys():
        value = fields[key]
        if isinstance(value, str) and re.fullmatch(_NUMBERS[key], value):
            value = float(value.rstrip(" %"))
        numbers[key] = int(value) if isinstance(value, float) and value.is_integer() else value
    return fields | numbers


def _keys(*schemas: type[_Settings]) -> list[str]:
    return list(dict.fromkeys(key for schema in schemas for key in schema.__struct_encode_fields__))


def _mapping(value: object, where: str, schema: type[_Settings] | None = None) -> dict[Any, Any]:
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
        return msgspec.convert(value, schema, dec_hook=lambda _type, size: parse_size(size))
    except msgspec.ValidationError as error:
        problem, _, key = str(error).partition(" - at `$.")
        if "matching regex" in problem:
            problem = "LVM allows no such name: use ASCII letters, digits, '.', '_', '+' and '-'"
        raise ConfigError(f"{(prefix + key).rstrip('.`')}: {problem}") from error


def parse_size(value: object) -> Bytes:
    text = str(value).strip(" ") if isinstance(value, str | int | float) else ""
    match = _QUANTITY.fullmatch(text)
    if not match:
        raise ValueError(
            _ambiguity(text) or f"{str(value)[:80]!r} is not a size such as 10Gi, 500M or 1048576"
        )
    number, binary, decimal, exponent = match.groups()
    size = _scaled(number, 1024, binary[0]) if binary else _scaled(number, 1000, decimal, int(exponent or 0))
    if size >= 1 << 63:
        raise ValueError(f"{value!r} is above the largest size, 8Ei less one byte")
    return Bytes(size)


def _scaled(number: str, base: int, prefix: str | None, exponent: int = 0) -> int:
    power = _PREFIXES.index(prefix.upper()) + 1 if prefix else 0
    size: int = ceil(Fraction(number) * base**power * 10**exponent)
    return size


def _ambiguity(text: str) -> str | None:
    match = _AMBIGUOUS_QUANTITY.fullmatch(text)
    if not match:
        return None
    number, prefix = match[1], match[2].upper()
    return (
        f"{text!r} could mean {number}{prefix}i ({_scaled(number, 1024, prefix)} bytes) or "
        f"{number}{prefix.replace('K', 'k')} ({_scaled(number, 1000, prefix)} bytes): write one of those"
    )


def schema() -> dict[str, Any]:
    """The file's JSON Schema. `load` checks more, such as that defaultClass exists."""
    size = {"type": ["string", "number"], "pattern": f"^ *{_QUANTITY.pattern} *$", "minimum": 0}
    text = msgspec.json.encode(msgspec.json.schema(Config, schema_hook=lambda _: dict(size)))
    result: dict[str, Any] = msgspec.json.decode(text.replace(rb"\\Z", b"$"))
    classes = result["$defs"]["Config"]["properties"]["classes"]
    classes |= {"minProperties": 1, "propertyNames": {"pattern": f"^{_CLASS_NAME.pattern}$"}}
    for definition in result["$defs"].values():
        for key, field in definition["properties"].items():
            if key in _NUMBERS:
                field |= {"type": [field["type"], "string"], "pattern": f"^{_NUMBERS[key]}$"}
    return result
