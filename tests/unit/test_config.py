import json
import re

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ruamel.yaml import YAML

from csi_driver import config
from csi_driver.cli import show
from csi_driver.errors import ConfigError
from tests.manual import ROOT

CLEAN = """\
defaultClass: safe
classes:
  safe:
    volumeGroup: data
    layout: {type: raid1, copies: 2}
    spare: 1Gi
  fast:
    volumeGroup: nvme
    layout: {type: striped, stripes: 2, stripeSize: 128Ki}
    wipe: none
"""


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "headroom.yaml"

    def load(text):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return config.load(path)

    return load


def test_defaults(load):
    loaded = load("classes: {only: {volumeGroup: vg, layout: {type: linear}}}")
    assert loaded.default_class == "only"
    only = loaded.classes["only"]
    assert (only.max_volumes, only.spare, only.quota, only.disk_tag, only.wipe) == (
        128,
        0,
        None,
        None,
        "zero",
    )


AS_JSON = {
    "defaultClass": "safe",
    "classes": {
        "safe": {"volumeGroup": "data", "layout": {"type": "raid1", "copies": 2}, "spare": 1 << 30},
        "fast": {
            "volumeGroup": "nvme",
            "layout": {"type": "striped", "stripes": 2, "stripeSize": "128Ki"},
            "wipe": "none",
        },
    },
}


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"---\n{CLEAN}...\n",
        json.dumps(AS_JSON, separators=(",", ":")),
        json.dumps(AS_JSON, indent="\t").encode("utf-8-sig"),
    ],
    ids=["crlf", "bom", "utf-16", "markers", "json", "json with tabs"],
)
def test_files_as_people_save_them(load, saved):
    assert load(saved) == load(CLEAN)


def test_anchors_share_settings(load):
    text = CLEAN.replace("  fast:", "  fast: &fast") + "  more: {<<: *fast, spare: 1}"
    assert load(text).classes["more"].volume_group == "nvme"


BOMB = "a0: &a0 {k: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n},' * 9}]}}\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (CLEAN.replace("spare", "spair"), ["classes.safe", "'spair'", "nearest is 'spare'"]),
        (CLEAN.replace("classes", "class"), ["'class'", "nearest is 'classes'"]),
        (CLEAN.replace("copies", "stripes"), ["classes.safe.layout", "raid1 layout", "'stripes'", "copies"]),
        (CLEAN.replace("type: raid1", "typ: raid1"), ["'typ'", "nearest is 'type'"]),
        (CLEAN.replace("type: raid1,", ""), ["type is needed"]),
        (CLEAN.replace("raid1", "raid"), ["classes.safe.layout.type", "nearest is 'raid"]),
        (CLEAN.replace(", copies: 2", ""), ["classes.safe.layout", "copies"]),
        (CLEAN.replace("copies: 2", "copies: 1"), ["classes.safe.layout.copies", ">= 2"]),
        (CLEAN.replace("128Ki", "100k"), ["classes.fast.layout", "power of two"]),
        (CLEAN.replace("1Gi", "1GB"), ["classes.safe.spare", "1Gi (1073741824 bytes) or 1G (1000000000"]),
        (CLEAN.replace("1Gi", "10g"), ["'10g' could mean 10Gi", "or 10G "]),
        (CLEAN.replace("1Gi", "2 K"), ["could mean 2Ki (2048 bytes) or 2k (2000 bytes)"]),
        (CLEAN.replace("1Gi", "1,5Gi"), ["'1,5Gi' is not a size"]),
        (CLEAN.replace("copies: 2", "copies: '1'"), ["classes.safe.layout.copies", ">= 2"]),
        (CLEAN.replace("copies: 2", "copies: two"), ["classes.safe.layout.copies", "Expected `int`"]),
        (CLEAN.replace("Class: safe", "Class: SAFE").replace("fast", "scratch"), ["nearest is 'safe'"]),
        (CLEAN.replace("raid1", "RAID1"), ["nearest is 'raid1'"]),
        (CLEAN.replace("wipe", "WIPE"), ["nearest is 'wipe'"]),
        (CLEAN.replace("1Gi", "-1"), ["classes.safe.spare", "not a size"]),
        (CLEAN.replace("1Gi", "true"), ["classes.safe.spare", "not a size"]),
        (CLEAN.replace("1Gi", "9Ei"), ["classes.safe.spare", "largest size"]),
        (CLEAN.replace("none", "off"), ["classes.fast.wipe", "zero, discard, none"]),
        (CLEAN.replace("data", "--force"), ["classes.safe.volumeGroup", "no such name"]),
        (CLEAN.replace("  fast:", "  a b:"), ["'a b' is not a class name"]),
        (CLEAN.replace("  fast:", "  safe:"), ["duplicate key"]),
        (CLEAN.replace("Class: safe", "Class: save"), ["defaultClass", "nearest is 'safe'"]),
        (CLEAN.replace("defaultClass: safe", ""), ["defaultClass is needed"]),
        (f"{CLEAN}---\n{CLEAN}", ["single document"]),
        ("classes: {}", ["at least one class"]),
        ("", ["expected a mapping, found nothing"]),
        (b"classes: \xff", ["invalid start byte"]),
        ("[" * 5000, ["deeper than 16"]),
        ("#" * (1 << 21), ["larger than"]),
        (BOMB, ["more than 100000 values"]),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_errors_name_the_file_and_the_cause(load, text, words):
    with pytest.raises(ConfigError) as caught:
        load(text)
    for word in ["headroom.yaml", *words]:
        assert word in str(caught.value)


def test_a_missing_file(tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.yaml: No such file"):
        config.load(tmp_path / "absent.yaml")


@given(st.integers(0, len(CLEAN)), st.integers(0, 9), st.text("[]{}:,&*!|>'\"#%-? \n\t0a.", max_size=4))
def test_a_damaged_file_loads_or_is_refused(load, start, cut, noise):
    try:
        assert load(CLEAN[:start] + noise + CLEAN[start + cut :]).classes
    except ConfigError as error:
        refusal = str(error)
    else:
        return
    assert "headroom.yaml" in refusal


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("10Gi", 10 << 30),
        ("10GiB", 10 << 30),
        ("10 Gi", 10 << 30),
        ("10gib", 10 << 30),
        ("1.50\xa0TiB", 3 << 39),
        ("512 B", 512),
        ("2 G", 2 * 10**9),
        ("1E", 10**18),
        ("1E3", 1000),
        ("500M", 500_000_000),
        ("1.5Ki", 1536),
        ("2k", 2000),
        ("1e3", 1000),
        (1e9, 10**9),
        (7, 7),
    ],
)
def test_sizes(text, size):
    assert config.parse_size(text) == size


@given(st.integers(0, 1 << 62))
def test_a_size_from_a_table_can_be_pasted(size):
    assert config.parse_size(show.size(size)) == pytest.approx(size, rel=0.005)


def accepted_by_the_schemas(settings):
    chart = json.loads((ROOT / "charts/headroom/values.schema.json").read_text())
    validators = (jsonschema.Draft202012Validator(config.schema()), jsonschema.Draft7Validator(chart))
    return [validator.is_valid({"classes": {"a": settings}}) for validator in validators]


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        ({"maxVolumes": "64", "spare": "10GiB"}, {"maxVolumes": 64, "spare": 10 << 30}),
        ({"maxVolumes": 64.0}, {"maxVolumes": 64}),
        ({"layout": {"type": "raid1", "copies": "3"}}, {"layout": {"type": "raid1", "copies": 3}}),
        (
            {"layout": {"type": "raid5", "stripes": "3", "stripeSize": "128 KiB"}},
            {"layout": {"type": "raid5", "stripes": 3, "stripeSize": 128 << 10}},
        ),
        (
            {"layout": {"type": "thin", "pool": "7", "overprovision": "1.5", "threshold": "80%"}},
            {"layout": {"type": "thin", "pool": "7", "overprovision": 1.5, "threshold": 80}},
        ),
    ],
)
def test_numbers_as_people_type_them(load, typed, plain):
    typed, plain = ({"volumeGroup": "data", "layout": {"type": "linear"}} | each for each in (typed, plain))
    assert load(json.dumps({"classes": {"a": typed}})) == load(json.dumps({"classes": {"a": plain}}))
    assert accepted_by_the_schemas(typed) == [True, True]


@pytest.mark.parametrize("size", ["10GB", "10g", "10m", "Gi", "10 Gi B"])
def test_the_schemas_refuse_what_is_no_sure_size(size):
    settings = {"volumeGroup": "data", "layout": {"type": "linear"}, "spare": size}
    assert accepted_by_the_schemas(settings) == [False, False]


SHARED = """\
defaultClass: safe
volumeGroups:
  data: {disks: [/dev/disk/by-id/nvme-*, "/dev/sd[b-d]"]}
classes:
  safe: {volumeGroup: data, share: 50%, spare: 2.5%, layout: {type: raid1, copies: 2}}
  dev:
    volumeGroup: data
    share: 30 %
    trimEvery: 1.5h
    layout: {type: thin, pool: pool0, backing: {type: raid5, stripes: "2"}}
"""


def test_shares_pools_and_groups(load):
    loaded = load(SHARED)
    safe, dev = loaded.classes.values()
    assert (safe.share.of(101), safe.spare.of(1000), dev.share) == (50, 25, config.Percent(30))
    assert (dev.trim_every, dev.layout.backing) == (5400, config.Raid5(2))
    assert loaded.volume_groups["data"].disks == ("/dev/disk/by-id/nvme-*", "/dev/sd[b-d]")
    document = YAML(typ="safe").load(SHARED)
    jsonschema.validate(document, config.schema())
    jsonschema.validate(document, json.loads((ROOT / "charts/headroom/values.schema.json").read_text()))


def test_shares_of_different_disk_tags_are_left_to_the_node(load):
    text = SHARED.replace("share: 50%", "diskTag: a, share: 90%").replace("trimEvery: 1.5h", "diskTag: b")
    assert load(text).classes["safe"].share == config.Percent(90)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("50%", "50", "classes.safe.share: '50' is not a percentage with its sign"),
        ("50%", "0.5", "classes.safe.share: '0.5' is not a percentage"),
        ("50%", "10Gi", "classes.safe.share: '10Gi' is not a percentage"),
        ("50%", "-5%", "classes.safe.share: '-5%' is not a percentage"),
        ("50%", "0%", "classes.safe.share: it must be above 0%"),
        ("50%", "101%", "classes.safe.share: '101%' is above 100%"),
        ("50%", "70.5%", "group data add up to 100.5%: safe 70.5%, dev 30%"),
        ("share: 50%", "diskTag: a, share: 71%", "add up to 101%"),
        ("2.5%", "200%", "classes.safe.spare: '200%' is above 100%"),
        ("1.5h", "90", "classes.dev.trimEvery: '90' is not a duration"),
        ("1.5h", "1h30m", "classes.dev.trimEvery: '1h30m' is not a duration"),
        ("1.5h", "1M", "'1M' is not a duration"),
        ("1.5h", "0s", "classes.dev.trimEvery: '0s' is less than a second"),
        ("pool0,", "pool0, size: 1Gi,", "classes.dev: share and layout.size exclude each other"),
        ("share: 30 %", "", "classes.dev.layout.backing: it applies to a pool that the driver makes"),
        ("raid5", "thin", "classes.dev.layout.backing.type: unknown layout type: 'thin'"),
        ("stripes", "copies", "classes.dev.layout.backing: unknown key for a raid5 layout"),
        ('"2"', "1", "classes.dev.layout.backing.stripes: Expected `int` >= 2"),
        ("type: raid1, copies: 2", "type: thin, pool: pool0", "pool0 is made of the share of class safe"),
        ("  data: {", "  date: {", "volumeGroups: unknown group"),
        ("disks:", "disk:", "volumeGroups.data: unknown key: 'disk'; the nearest is 'disks'"),
        ('[/dev/disk/by-id/nvme-*, "/dev/sd[b-d]"]', "/dev/sdb", "volumeGroups.data.disks: Expected `array`"),
        ("/dev/sd[b-d]", "sdb", "volumeGroups.data.disks[1]: 'sdb' is not a path below /dev/"),
        ('"/dev/sd[b-d]"', "{match: sdb, tag: fast}", "volumeGroups.data.disks[1]: 'sdb' is not a path"),
        (
            '"/dev/sd[b-d]"',
            "{match: /dev/sdb, tags: a}",
            "disks[1]: unknown key: 'tags'; the nearest is 'tag'",
        ),
        ('"/dev/sd[b-d]"', "{match: /dev/sdb}", "disks[1]: Object missing required field `tag`"),
        ('"/dev/sd[b-d]"', "{match: /dev/sdb, tag: a b}", "disks[1].tag: LVM allows no such name"),
        ("/dev/sd[b-d]", "/dev/../etc/*", "`..`"),
        ("/dev/sd[b-d]", "/dev/sd[b-d", "not closed"),
        ("/dev/sd[b-d]", "/dev/sd[^a]", "write `[!`"),
        ("/dev/sd[b-d]", "/dev/sd{b,c}", "braces"),
        ("/dev/sd[b-d]", "/dev/**", "has `**`"),
        ("/dev/sd[b-d]", "/dev/sdb /dev/sdc", "an item of its own"),
        ("/dev/sd[b-d]", "/dev/sdb,/dev/sdc", "an item of its own"),
        (
            "classes:",
            "  more: {disks: [/dev/disk/by-id/nvme-*]}\n"
            "classes:\n  x: {volumeGroup: more, layout: {type: linear}}",
            "volumeGroups.more.disks[0]: '/dev/disk/by-id/nvme-*' is also a disk of group data",
        ),
    ],
)
def test_bad_shares_globs_and_durations_name_the_key_and_the_cause(load, old, new, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        load(SHARED.replace(old, new))


UPKEEP = """
volumeGroups:
  data: {standby: [/dev/sd*], repairAfter: 10m, scrubEvery: 30d, backgroundRate: 100Mi}
classes:
  main: {volumeGroup: data, layout: {type: linear}}
"""


def test_the_upkeep_of_a_group(load):
    assert load(UPKEEP).volume_groups["data"] == config.GroupSettings(
        (), ("/dev/sd*",), 600, 2592000, 100 << 20
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("100Mi", "100", "backgroundRate is in bytes a second, and at least 1Mi"),
        ("100Mi", "100MB/s", "volumeGroups.data.backgroundRate: '100MB/s' is not a size"),
        ("10m", "600", "volumeGroups.data.repairAfter: '600' is not a duration"),
        ("scrubEvery: 30d", "ephemeral: true", "volumeGroups.data: ephemeral needs `disks`"),
        ("30d", "0d", "leave the key out for never"),
        ("/dev/sd*", "sd*", "volumeGroups.data.standby[0]: 'sd*' is not a path below /dev/"),
    ],
)
def test_mistakes_in_the_upkeep_of_a_group(load, old, new, message):
    with pytest.raises(config.ConfigError) as caught:
        load(UPKEEP.replace(old, new))
    assert message in str(caught.value)
