"""What the operator commands share: the node that they look at, and how they print."""

import logging
import sys
from collections.abc import Collection, Iterable
from pathlib import Path

import msgspec
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from csi_driver import config
from csi_driver.errors import ConfigError
from csi_driver.host.devices import printable
from csi_driver.node import Node
from csi_driver.work import due

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")


def open_node(path: Path | None, node_id: str = "operator") -> Node:
    if path is None:
        raise ConfigError("name the configuration with --config FILE, or in HEADROOM_CONFIG")
    # What the driver would log, these commands print.
    logging.disable()
    return due.open_node(config.load(path), node_id, serving=False)


def print_json(value: object) -> None:
    # The hook is for the configuration's sizes, which are a kind of int.
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(value, enc_hook=int)) + b"\n")


def console(stderr: bool = False) -> Console:
    """Into a pipe nothing is wrapped, so that each row is one line."""
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 10_000
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False, soft_wrap=False)


def table(*headings: str, right: Collection[str | int] = ()) -> Table:
    """`right` has the headings or the numbers of the columns that are aligned so."""
    columns = [Column(each, overflow="fold") for each in headings]
    for number, column in enumerate(columns):
        column.justify = "right" if number in right or column.header in right else "left"
    return Table(*columns, box=None, pad_edge=False, header_style="bold", show_header=any(headings))


def text(words: str, style: str = "") -> Text:
    """Names come from users, and must not steer the terminal."""
    return Text(printable(words), style)


def size(count: int) -> str:
    power = min(len(_UNITS) - 1, max(0, abs(count).bit_length() - 1) // 10)
    return f"{count / 1024**power:.2f} {_UNITS[power]}" if power else f"{count} B"


def bar(parts: Iterable[tuple[int, str, str]], whole: int, width: int) -> Text:
    """Each part is a size, a character and a style. `whole` takes the full width."""
    result, done = Text(), 0
    for count, character, style in parts:
        done += count
        result.append(character * (round(done * width / max(whole, 1)) - len(result)), style)
    return result
