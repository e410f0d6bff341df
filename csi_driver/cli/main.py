"""The commands and their options. Each imports what it needs only when it runs."""

from pathlib import Path

import click

from csi_driver import VERSION
from csi_driver.errors import HeadroomError
from csi_driver.host.programs import DEFAULT_DEADLINE_SECONDS


@click.group()
@click.version_option(VERSION, prog_name="headroom")
def main() -> None:
    """A CSI plugin for LVM with exact available and total capacity."""


@main.command()
@click.option(
    "--config", type=click.Path(path_type=Path), required=True, help="The classes, as YAML or JSON."
)
@click.option("--endpoint", metavar="unix:///PATH", required=True, help="The socket to listen on.")
@click.option("--node-id", metavar="NAME", required=True, help="This node's name in the orchestrator.")
@click.option(
    "--command-timeout",
    type=click.FloatRange(1, 86400),
    metavar="SECONDS",
    default=DEFAULT_DEADLINE_SECONDS,
    show_default=True,
    help="Kill lvm, mkfs or any other program that runs for longer.",
)
def serve(config: Path, endpoint: str, node_id: str, command_timeout: float) -> None:
    """Serve Identity, Controller and Node on one socket."""
    from csi_driver.cli.serve import run

    try:
        run(config, endpoint, node_id, command_timeout)
    except (HeadroomError, OSError) as error:
        raise click.ClickException(str(error)) from error
