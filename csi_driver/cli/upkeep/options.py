"""Their options."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

from csi_driver.cli.operator import apply_option, common

_Command = Callable[..., Any]
_DISK = """

DISK is a path, a last known path, a serial number or a UUID, or the word `missing` where exactly one is.
Without --apply it only shows the plan. The exit status is 1 if it cannot be done, or if volumes keep the disk
in its group.
"""
_no_wait = click.option("--no-wait", is_flag=True, help="Leave the work to the driver, and do not follow it.")


def _disk_command(function: _Command) -> click.Command:
    words = f"{function.__doc__}{_DISK}"
    return click.command(help=words)(click.argument("disk")(common(apply_option(_no_wait(function)))))


def _leaving(function: _Command) -> _Command:
    names = partial(click.option, multiple=True)
    cancel = click.option("--cancel", is_flag=True, help="Stop the work. What has been done stays so.")
    move = names("--move", metavar="NAME", help="Include this foreign volume. Repeatable.")
    lose = names("--lose", metavar="ID", help="Remove this volume, which has no copy left. Repeatable.")
    return lose(move(cancel(function)))


def _run(action: str, **options: Any) -> None:
    from csi_driver.cli.upkeep import replace
    from csi_driver.disks.replace import arguments
    from csi_driver.metadata import Action

    if not replace.run(arguments.Request(Action(action), **options)):
        raise click.exceptions.Exit(1)


@_disk_command
@click.argument("new", required=False)
@_leaving
def replace(**options: Any) -> None:
    """Put what DISK held onto NEW, a blank disk or an empty one of the group."""
    if options["new"] is None and not options["cancel"]:
        raise click.UsageError("Missing argument 'NEW'.")
    _run("replace", **options)


@_disk_command
@_leaving
def drain(**options: Any) -> None:
    """Put what DISK held onto the group's other disks."""
    _run("drain", **options)


@_disk_command
@_leaving
def forget(**options: Any) -> None:
    """Give up a missing disk with nothing in its place. Its mirrors stay degraded."""
    _run("forget", **options)


@_disk_command
@click.option(
    "--stale", is_flag=True, help="Even though a missing disk may have newer data, which is then lost."
)
def rejoin(**options: Any) -> None:
    """Take back a disk that has returned, and bring its legs up to date."""
    _run("rejoin", **options)


@click.command()
@click.argument("volume", required=False)
@common
@click.option("--repair", is_flag=True, help="Make legs that differ equal. It cannot know which is right.")
@click.option("--apply", is_flag=True, help="Needed with --repair.")
@_no_wait
def scrub(
    volume: str | None, config: Path | None, as_json: bool, repair: bool, apply: bool, no_wait: bool
) -> None:
    """Check the legs of a RAID volume, or of all, against each other.

    For a thin volume it checks the pool. The exit status is 1 if legs differ, or a volume cannot be checked.
    """
    from csi_driver.cli.upkeep.scrub import run

    if not run(config, volume, repair, apply or not repair, not no_wait, as_json):
        raise click.exceptions.Exit(1)


@click.command("forget-group")
@click.argument("group")
@common
@apply_option
def forget_group(group: str, config: Path | None, as_json: bool, apply: bool) -> None:
    """Give up a group whose disks will never return, so that it can be made anew.

    Its volumes are lost. Without --apply it only lists them, as far as they are known.
    """
    from csi_driver.cli.upkeep.forget_group import run

    run(config, group, apply, as_json)


@click.command("import")
@click.argument("disks", metavar="DISK...", nargs=-1, required=True)
@common
@apply_option
@_no_wait
@click.option("--partial", is_flag=True, help="Even though a disk of the group is gone for good.")
@click.option("--cancel", is_flag=True, help="Stop an import. The disks keep all of their volumes.")
def import_(**options: Any) -> None:
    """Make the volumes on another node's disks this node's.

    Name every disk of its group. Without --apply it only shows the plan. The exit status is 1 if it cannot be
    done, as when that node still serves the disks.
    """
    from csi_driver.cli.upkeep.import_disks import run

    if not run(**options):
        raise click.exceptions.Exit(1)


COMMANDS = (replace, drain, forget, rejoin, scrub, forget_group, import_)
