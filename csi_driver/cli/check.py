"""`headroom check`."""

from pathlib import Path

from csi_driver.cli import show
from csi_driver.diagnostics import checks
from csi_driver.diagnostics.host_checks import Finding
from csi_driver.errors import ConfigError
from csi_driver.host import options
from csi_driver.host.options import HostOptions

_STYLES = {"ok": "green", "warning": "yellow", "error": "bold red"}


def run(config: Path | None, strict: bool, as_json: bool, io_cgroup: str) -> bool:
    """Whether the node passes."""
    try:
        node = show.open_node(config)
    except ConfigError as error:
        findings = [
            Finding(
                "error",
                "configuration",
                str(error),
                "Correct the file. `headroom schema config` lists every key.",
            )
        ]
    else:
        findings = [Finding("ok", "configuration", f"its classes are {', '.join(node.config.classes)}")]
        with options.using(HostOptions(io_cgroup=io_cgroup)):
            findings += checks.check(node)
    if as_json:
        show.print_json(findings)
    else:
        table = show.table("", "", "")
        for each in findings:
            subject = f"{each.subject} ({each.claim})" if each.claim else each.subject
            words = show.text(each.message) + show.text(f". {each.advice}" if each.advice else "", "bold")
            table.add_row(show.text(each.level, _STYLES[each.level]), show.text(subject), words)
        show.console().print(table)
    return not any(each.level == "error" or (strict and each.level == "warning") for each in findings)
