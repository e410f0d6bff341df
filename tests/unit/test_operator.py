"""What the operator's commands do without LVM."""

import codecs
import io
import json

import pytest
from click.testing import CliRunner

from csi_driver.cli import persistent_volumes
from csi_driver.cli.main import main
from csi_driver.errors import InvalidRequest
from csi_driver.host import serials


def volume(driver, handle):
    return {"kind": "PersistentVolume", "spec": {"csi": {"driver": driver, "volumeHandle": handle}}}


def handles_in(data):
    file = io.BytesIO(data)
    file.name = "pvs.json"
    return persistent_volumes.handles_in(file)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_of_volumes_as_people_save_it(encoding):
    items = [volume("lvm.headroom.csi", "ours"), volume("other", "theirs"), {"spec": {"nfs": {}}}]
    text = json.dumps({"kind": "List", "items": items}, indent=1).replace("\n", "\r\n")
    assert handles_in(text.encode(encoding)) == {"ours"}


@pytest.mark.parametrize(
    "data",
    [
        b"",
        codecs.BOM_UTF8 + b"kind: List",
        b"[" * 100_000,
        json.dumps(volume("lvm.headroom.csi", "one")).encode(),
        b'{"kind": "List", "items": [{"kind": "PersistentVolumeClaim", "spec": {}}]}',
        b'{"kind": "PersistentVolumeList", "items": [], "metadata": {"continue": "more"}}',
    ],
    ids=["empty", "yaml", "deep", "one", "claims", "a page"],
)
def test_what_would_make_false_orphans_is_refused(data):
    with pytest.raises(InvalidRequest, match=r"pvs\.json is not the output of"):
        handles_in(data)


def test_serial_numbers_are_found_under_partitions_and_mappings(tmp_path):
    for name, contents in {
        "nvme0n1/device/serial": b"S4EVNX0   \n",
        "nvme0n1/nvme0n1p2/partition": b"2\n",
        "sda/device/vpd_pg80": b"\0\x80\0\x0a  WD-123\0\0",
        "loop0/serial": b"(null)",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(contents)
    (tmp_path / "md0/slaves").mkdir(parents=True)
    for lower in (tmp_path / "nvme0n1/nvme0n1p2", tmp_path / "sda", tmp_path / "loop0"):
        (tmp_path / "md0/slaves" / lower.name).symlink_to(lower)
    assert serials.under(tmp_path / "md0") == ["S4EVNX0", "WD-123"]


def test_completion_knows_commands_and_classes(tmp_path):
    config = tmp_path / "config"
    config.write_text("classes: {safe: {volumeGroup: data, layout: {type: linear}}}")

    def completed(line):
        words = {
            "COMP_WORDS": line,
            "COMP_CWORD": str(line.count(" ")),
            "_HEADROOM_COMPLETE": "bash_complete",
        }
        return CliRunner().invoke(main, env=words, prog_name="headroom").stdout.split()

    assert completed("headroom ex") == ["plain,explain"]
    assert completed(f"headroom explain --config {config} s") == ["plain,safe"]
    assert "_HEADROOM_COMPLETE=bash_complete" in CliRunner().invoke(main, ["completion", "bash"]).stdout


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ("capacity", "--config"),
        ("volumes --config /no/such/file", "No such file"),
        ("explain --add-disk 1GB", "could mean 1Gi"),
        ("adopt data/old --claim data-0", "NAMESPACE/NAME"),
        ("adopt data/old --name Old_Name", "not a Kubernetes name"),
        ("capacity --endpoint localhost:1", "unix:///PATH"),
        ("serve --config x --endpoint x --node-id x --location a..b", "--location"),
    ],
)
def test_bad_arguments_name_their_cause(arguments, why):
    result = CliRunner().invoke(main, arguments.split(), catch_exceptions=False)
    assert result.exit_code
    assert why in result.stderr
