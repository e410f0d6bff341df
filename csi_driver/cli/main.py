"""The commands and their options. Each imports what it needs only when it runs."""

import os
from pathlib import Path
from typing import Any

import click
from click import shell_completion

from csi_driver import VERSION
from csi_driver.cli import operator
from csi_driver.cli.upkeep import options as upkeep
from csi_driver.errors import HeadroomError
from csi_driver.host.options import DEFAULT_COMMAND_TIMEOUT

_health_option = click.option(
    "--advertise-health", is_flag=True, help="List the capabilities of CSI 1.14's health calls."
)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # Click ends quietly for this.
            raise
        except (HeadroomError, OSError) as error:
            hint = ". LVM needs root" if isinstance(error, PermissionError) and os.geteuid() else ""
            raise click.ClickException(f"{error}{hint}") from error


@click.group(
    cls=_Commands,
    commands=(*operator.COMMANDS, *upkeep.COMMANDS),
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(VERSION, prog_name="headroom")
def main() -> None:
    """A CSI plugin for LVM with exact available and total capacity."""


@main.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script that completes these commands in a shell.

    For bash: source <(headroom completion bash)
    """
    shell_completion.shell_complete(main, {}, "headroom", "_HEADROOM_COMPLETE", f"{shell}_source")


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
    default=DEFAULT_COMMAND_TIMEOUT,
    show_default=True,
    help="Kill lvm, mkfs or any other program that runs for longer.",
)
@click.option(
    "--report-namespace",
    metavar="NAME",
    help="In a Kubernetes pod: keep this node's figures in a Lease there.",
)
@click.option(
    "--peer-address",
    metavar="HOST:PORT",
    help="Listen there for the cluster's controller, with mutual TLS. It needs --report-namespace.",
)
@click.option("--location", metavar="DOTTED.NAME", default="", help="For hints, such as rack7.dc1.example.")
@click.option("--metrics-address", metavar="HOST:PORT", help="Serve Prometheus metrics there.")
@click.option("--log-format", type=click.Choice(["text", "json"]), default="text", show_default=True)
@_health_option
@click.option(
    "--snapshot-size",
    type=click.Choice(["granted", "requested"]),
    default="granted",
    show_default=True,
    help="What a snapshot's size_bytes is: the space that it takes, or its source's request before rounding.",
)
@operator.io_cgroup_option
def serve(config: Path, **options: Any) -> None:
    """Serve Identity, Controller and Node on one socket."""
    from csi_driver.cli.serve import run

    run(config, **options)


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
@click.option("--metrics-address", metavar="HOST:PORT", help="Serve Prometheus metrics there.")
def scheduler(**options: Any) -> None:
    """Be a Kubernetes scheduler extender that never overcommits a node."""
    from csi_driver.cli.scheduler import run_extender

    run_extender(**options)


@main.command()
@click.option("--endpoint", metavar="unix:///PATH", help="Serve CSI there, for the sidecars.")
@click.option(
    "--namespace",
    metavar="NAME",
    default="headroom",
    show_default=True,
    help="The drivers' --report-namespace.",
)
@click.option(
    "--steer",
    type=click.Choice(["ahead", "late"]),
    default="ahead",
    show_default=True,
    help="Select a copy's node at once, or only after a scheduler has chosen a wrong one.",
)
@_health_option
def controller(**options: Any) -> None:
    """Serve CSI for a Kubernetes cluster, and send each call and each copy to its node."""
    from csi_driver.cli.controller import run

    run(**options)


@main.command()
@click.option("-n", "--namespace", metavar="NAME", default="headroom", show_default=True, help="The chart's.")
@click.option("--kubeconfig", type=click.Path(path_type=Path), help="By default, the one that kubectl uses.")
@click.option("--context", metavar="NAME", help="By default, the kubeconfig's current one.")
@operator.json_option
def cluster(**options: Any) -> None:
    """Show every node's capacity in a Kubernetes cluster, and why claims are Pending."""
    from csi_driver.cli.cluster import run

    run(**options)
