import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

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
