"""The options of the commands for operators. Each works whether or not the driver runs."""

import contextlib
import json
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import click

from csi_driver.errors import HeadroomError

_Command = TypeVar("_Command", bound=Callable[..., Any])


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, with sizes in bytes.")
apply_option = click.option("--apply", is_flag=True, help="Do it. Without this, only show the plan.")


def common(command: _Command) -> _Command:
    path, text = click.Path(path_type=Path), "The driver's configuration."
    config = click.option("--config", type=path, envvar="HEADROOM_CONFIG", show_envvar=True, help=text)
    return config(json_option(command))


io_cgroup_option = click.option(
    "--io-cgroup",
    metavar="PATH",
    default="",
    envvar="HEADROOM_IO_CGROUP",
    show_envvar=True,
    help="The cgroup that is held to the I/O ceilings, or `off`. By default, the parent of all pods.",
)


def _class_names(context: click.Context, _: click.Parameter, start: str) -> list[str]:
    from csi_driver import config

    with contextlib.suppress(HeadroomError):
        if path := context.params.get("config"):
            return [name for name in config.load(path).classes if name.startswith(start)]
    return []


@click.command()
@common
@click.option("--endpoint", metavar="unix:///PATH", help="Ask this running driver, and not the disks.")
def capacity(config: Path | None, as_json: bool, endpoint: str | None) -> None:
    """Show each class's total, available and volumes."""
    from csi_driver.cli.capacity import run

    run(config, endpoint, as_json)


@click.command()
@common
@click.option(
    "--pvs",
    type=click.File("rb"),
    help="The output of `kubectl get pv -o json`, or - to read it from a pipe. Volumes not in it are marked.",
)
def volumes(config: Path | None, as_json: bool, pvs: BinaryIO | None) -> None:
    """List volumes and snapshots, with their disks and health.

    It changes nothing, and removes no orphan.
    """
    from csi_driver.cli.volumes import run

    run(config, pvs, as_json)


@click.command()
@common
def disks(config: Path | None, as_json: bool) -> None:
    """List each group's disks, and why others that match were not taken.

    It changes nothing. Only the driver takes a disk.
    """
    from csi_driver.cli.disks import run

    run(config, as_json)


def _size(value: str) -> int:
    from csi_driver.config import parse_size

    return parse_size(value)


@click.command()
@click.argument("what", metavar="[CLASS | VOLUME]", required=False, shell_complete=_class_names)
@common
@click.option(
    "--add-disk",
    type=_size,
    metavar="SIZE",
    multiple=True,
    help="Also show the class with such a disk, as in 100Gi. Repeatable.",
)
def explain(what: str | None, config: Path | None, as_json: bool, add_disk: tuple[int, ...]) -> None:
    """Show where every byte of a class goes, or a volume's facts.

    With no argument it explains the default class. A volume is named by its ID, its name, its claim as
    [NAMESPACE/]NAME, or its logical volume or device.
    """
    from csi_driver.cli.explain import run

    run(config, what, add_disk, as_json)


@click.command()
@common
@click.option("--strict", is_flag=True, help="Fail for warnings too.")
@io_cgroup_option
def check(config: Path | None, as_json: bool, strict: bool, io_cgroup: str) -> None:
    """Check the configuration, tools, kernel and volume groups.

    The exit status is 1 if there is an error, and else 0.
    """
    from csi_driver.cli.check import run

    if not run(config, strict, as_json, io_cgroup):
        raise click.exceptions.Exit(1)


@click.command()
@click.argument("source", metavar="VOLUME")
@common
@click.option(
    "--class", "class_name", metavar="NAME", shell_complete=_class_names, help="Needed if several match."
)
@click.option(
    "--as",
    "kind",
    type=click.Choice(["ext4", "xfs", "btrfs", "block"]),
    help="By default, the filesystem that it holds.",
)
@click.option(
    "--claim", metavar="NAMESPACE/NAME", default="", help="Reserve the PersistentVolume for this claim."
)
@click.option("--name", metavar="NAME", default="", help="The PersistentVolume's name.")
@click.option(
    "--storage-class", metavar="NAME", help="The StorageClass. By default the chart's for the class."
)
@click.option(
    "--node-id",
    metavar="NAME",
    envvar="HEADROOM_NODE_ID",
    show_envvar=True,
    default=socket.gethostname,
    help="The driver's --node-id. By default the host's name.",
)
@click.option("--undo", is_flag=True, help="Give an adopted volume back, named by its ID or as before.")
@apply_option
def adopt(**options: Any) -> None:
    """Take an existing logical volume into a class.

    It tags and renames the volume without touching its data, and prints a PersistentVolume for it. VOLUME is
    GROUP/NAME, a path to its device, or its name alone.
    """
    from csi_driver.cli.adopt import run

    run(**options)


@click.command()
@click.argument("of", type=click.Choice(["config", "info"]))
def schema(of: str) -> None:
    """Print the JSON Schema of the configuration or the info document."""
    from csi_driver import config
    from csi_driver.volumes import info

    body = config.schema() if of == "config" else info.schema()
    click.echo(json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema", **body}, indent=2))


@click.command("udev-rule")
@click.option(
    "--install",
    "directory",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Write it into this directory, such as /etc/udev/rules.d, and apply it to the volumes that exist.",
)
@click.option(
    "--also",
    type=click.Path(path_type=Path),
    metavar="DIRECTORY",
    help="With --install: write it here too, unless this directory is read-only or cannot be made.",
)
def udev_rule(directory: Path | None, also: Path | None) -> None:
    """Print the udev rule that keeps the host from reading tenants' data."""
    from csi_driver.host import udev

    if also and not directory:
        raise click.UsageError("--also needs --install")
    # First, since a rule in /etc hides the one of its name in /run.
    if also:
        try:
            also.mkdir(exist_ok=True)
            udev.install_rule(also)
        except OSError as error:
            click.echo(f"The rule is not kept in {also}: {error.strerror}.", err=True)
    if directory:
        udev.install_rule(directory)
    else:
        click.echo(udev.rule(), nl=False)


COMMANDS = (capacity, volumes, disks, explain, check, adopt, schema, udev_rule)
