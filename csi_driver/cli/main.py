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
@click.option(
    "--report-namespace",
    metavar="NAME",
    help="In a Kubernetes pod: keep this node's figures in a Lease there, for `headroom scheduler`.",
)
def serve(
    config: Path, endpoint: str, node_id: str, command_timeout: float, report_namespace: str | None
) -> None:
    """Serve Identity, Controller and Node on one socket."""
    from csi_driver.cli.serve import run

    try:
        run(config, endpoint, node_id, command_timeout, report_namespace)
    except (HeadroomError, OSError) as error:
        raise click.ClickException(str(error)) from error


@main.command()
@click.option("--namespace", metavar="NAME", required=True, help="The drivers' --report-namespace.")
@click.option(
    "--listen", metavar="HOST:PORT", default="127.0.0.1:9809", show_default=True, help="For kube-scheduler."
)
@click.option(
    "--strategy",
    type=click.Choice(["spread", "pack"]),
    default="spread",
    show_default=True,
    help="Prefer the emptiest node, or the fullest that fits.",
)
def scheduler(namespace: str, listen: str, strategy: str) -> None:
    """Be a Kubernetes scheduler extender that never overcommits a node."""
    from csi_driver.cli.scheduler import run

    try:
        run(namespace, listen, strategy)
    except (HeadroomError, OSError) as error:
        raise click.ClickException(str(error)) from error
