"""The one way in which `lvm` is run."""

import re

from csi_driver.errors import NoExtents, ProgramFailed
from csi_driver.host.programs import run_hot
from csi_driver.lvm.state import Scope

# The host's lvm.conf applies, filters and locking above all. These are the settings with which it could
# change the shape of a report, or regroup the extents that a command names.
_OVERRIDES = (
    'report{buffered=1 compact_output=0 compact_output_cols="" list_item_separator="," '
    "mark_hidden_devices=0 prefixes=0 columns_as_rows=0} "
    'log{report_command_log=0 silent=0 verbose=0 command_names=0 prefix=" "} '
    'allocation{cling_tag_list=["@headroom.none"] maximise_cling=1}'
)
_NO_EXTENTS = re.compile("[Ii]nsufficient .*(space|extents)")


def lvm(scope: Scope, command: str, *arguments: str) -> str:
    devices = [f"--devices={path}" for path in scope]
    try:
        return run_hot("lvm", command, *arguments, *devices, "--config", _OVERRIDES)
    except ProgramFailed as error:
        kind = NoExtents if _NO_EXTENTS.search(error.stderr) else ProgramFailed
        raise kind(command, error.status, error.stderr) from None
