"""The configuration file."""

from csi_driver.config.reading import MAX_DEPTH, MAX_FILE_BYTES, MAX_VALUES, load, schema
from csi_driver.config.settings import (
    LAYOUT_TYPES,
    Config,
    GroupSettings,
    LayoutSettings,
    Linear,
    LvmName,
    LvmTag,
    Raid1,
    Raid5,
    Raid6,
    Raid10,
    StorageClass,
    Striped,
    Stripes,
    ThickSettings,
    Thin,
    Wipe,
)
from csi_driver.errors import ConfigError
from csi_driver.units import Bytes, Percent, Seconds, parse_size

__all__ = [
    "LAYOUT_TYPES",
    "MAX_DEPTH",
    "MAX_FILE_BYTES",
    "MAX_VALUES",
    "Bytes",
    "Config",
    "ConfigError",
    "GroupSettings",
    "LayoutSettings",
    "Linear",
    "LvmName",
    "LvmTag",
    "Percent",
    "Raid1",
    "Raid5",
    "Raid6",
    "Raid10",
    "Seconds",
    "StorageClass",
    "Striped",
    "Stripes",
    "ThickSettings",
    "Thin",
    "Wipe",
    "load",
    "parse_size",
    "schema",
]
