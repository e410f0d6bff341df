"""Helm and the driver must agree on what a configuration may say, or a node's driver would not start.

Each run of Helm takes a while, so the cases that the driver accepts are rendered many at a time.
"""

import json
import random

import pytest

from csi_driver import config
from csi_driver.errors import ConfigError
from tests.cluster.charts import LINEAR, config_of, render, template
from tests.pools import THIN

MAX_POOLS = 32


def of_class(**settings):
    return {"classes": {"a": LINEAR | settings}}


def of_layout(kind, **settings):
    return of_class(layout={"type": kind, **settings})


def of_thin(**settings):
    return of_class(layout=THIN | settings)


def of_group(**settings):
    return of_class() | {"volumeGroups": {"data": settings}}


def of_two_groups(first, second):
    classes = {"a": LINEAR, "b": LINEAR | {"volumeGroup": "more"}}
    return {"classes": classes, "volumeGroups": {"data": first, "more": second}}


def around(least, most):
    """The schema bounds a number, and the templates one in quotes."""
    return [least - 1, least, most, most + 1, *map(str, (least - 1, least, most, most + 1))]


TAGGED = {"match": "/dev/sdb", "tag": "fast"}
DURATIONS = ["1s", "0.017 m", "0.001h", "0s", "0.999s", "0.016m", 600, "never"]
SIZES = [
    0,
    "0",
    "0.1",
    "7.9Ei",
    "9E",
    "9e18",
    "8Ei",
    "10E",
    "1e19",
    "1e99",
    str(1 << 63),
    1 << 63,
    1e21,
    "1GB",
]
RATES = [1 << 20, 1 << 40, "1048576", "1 MiB", "1024Ki", "1049k", "1.1M", ".001Gi", "+2e6", "1E", "1Ti"]
RATES += [0, (1 << 20) - 1, "100", "1M", "1023Ki", "1e6", "0Ti", "8Ei", "100MB", "100Mi/s", "10%"]
STRIPE_SIZES = [4096, "4ki", "0.5Mi", "4095.5", "4.096k", "1Gi", 1 << 30]
STRIPE_SIZES += [0, 2048, "100Ki", "64k", "2Gi", "4096.00000000000000000001"]
PATTERNS = ["/dev/sd[!a]", "/dev/a,b", "/dev/.a", "/dev/é<&>\\'\"#", "/dev/disk/*/a?"]
PATTERNS += ["/dev/", "/dev//a", "/dev/a/", "/dev/../a", "/dev/a/.", "/dev/a,/dev/b", "/dev/**", "/dev/{a}"]
PATTERNS += [
    "/dev/[a",
    "/dev/[a/]",
    "/dev/[]",
    "/dev/[!]",
    "/dev/[^a]",
    "/dev/a\xa0",
    "/dev/a\x01",
    "/dev/a\v",
]
CASES = {
    "maxVolumes": [of_class(maxVolumes=each) for each in around(1, 1_000_000)],
    "copies": [of_layout("raid1", copies=each) for each in around(2, 10)],
    "stripes": [
        of_layout(kind, stripes=each)
        for kind, *bounds in (("striped", 2, 128), ("raid10", 2, 32), ("raid5", 2, 63), ("raid6", 3, 62))
        for each in around(*bounds)
    ],
    "stripeSize": [of_layout("striped", stripes=2, stripeSize=each) for each in STRIPE_SIZES],
    "backing": [
        of_thin(size="1Gi", backing={"type": "raid5", "stripes": stripes, "stripeSize": size})
        for stripes, size in (("2", "8Ki"), ("1", "8Ki"), ("2", "9Ki"))
    ],
    "overprovision": [of_thin(overprovision=each) for each in (*around(1, 1000), "0.999999999", 1.5)],
    "threshold": [of_thin(threshold=each) for each in (0, 1e-7, 100, 101, "0%", "0.1 %", "100", "100.1%")],
    "size": [of_thin(size=each) for each in SIZES],
    "spare": [of_class(spare=each) for each in ("7Ei", "8Ei", "100%", "100.1%")],
    "quota": [of_class(quota=each) for each in ("0%", "7Ei", "8Ei")],
    "trimEvery": [of_class(trimEvery=each) for each in DURATIONS],
    "repairAfter": [of_group(repairAfter=each) for each in ("1s", "0s")],
    "scrubEvery": [of_group(scrubEvery=each) for each in ("0.001d", "0d")],
    "backgroundRate": [of_group(backgroundRate=each) for each in RATES],
    "standby": [of_group(standby=[each]) for each in ("/dev/sd?", "/dev/**", TAGGED)],
    "ephemeral": [of_group(ephemeral=True, disks=each) for each in ([], [TAGGED])],
    "disks": [
        *(of_group(disks=[each]) for each in PATTERNS),
        *(
            of_group(disks=[TAGGED | each])
            for each in ({}, {"match": "/dev/**"}, {"tag": "a b"}, {"tag": ""})
        ),
        *(of_group(disks=[TAGGED, each]) for each in (TAGGED, "/dev/sdb", TAGGED | {"tag": "slow"})),
        *(of_two_groups({"disks": ["/dev/sdb"]}, {"disks": [each]}) for each in ("/dev/sdb", TAGGED)),
        of_two_groups({"disks": ["/dev/sdb"]}, {"standby": ["/dev/sdb"]}),
    ],
}


def loaded(case, directory):
    """None if the driver refuses it."""
    file = directory / "case"
    file.write_text(json.dumps(case | {"defaultClass": "a"}))
    try:
        return config.load(file)
    except ConfigError:
        return None


def compare(cases, directory, word=""):
    verdicts = [(case, loaded(case, directory)) for case in cases]
    good = [(case, found) for case, found in verdicts if found]
    assert 0 < len(good) < len(cases)
    for start in range(0, len(good), MAX_POOLS):
        batch = dict(enumerate(good[start : start + MAX_POOLS]))
        pools = [case | {"name": f"p{n}", "nodeSelector": {"n": str(n)}} for n, (case, _) in batch.items()]
        objects = render({"nodePools": pools}, "--show-only=templates/driver.yaml")
        for number, (_, found) in batch.items():
            assert config_of(objects, directory, f"headroom-node-p{number}") == found
    for case in (case for case, found in verdicts if not found):
        done = template(case)
        assert done.returncode != 0, case
        assert word in done.stderr


@pytest.mark.parametrize("key", CASES)
def test_the_chart_has_the_driver_s_limits(key, tmp_path):
    compare(CASES[key], tmp_path, key)


def test_the_chart_judges_classes_together_as_the_driver_does(tmp_path):
    chance = random.Random(0)

    def some(**choices):
        return {key: chance.choice(each) for key, each in choices.items() if chance.random() < 0.4}

    def one_class():
        thin = THIN | some(pool=["other"], size=["1Gi"], backing=[{"type": "linear"}])
        shares = ["33.333333%", "33.333334%", "66.666667 %", "100%"]
        return LINEAR | some(layout=[thin], share=shares, diskTag=["x", "y"], volumeGroup=["more"])

    compare([{"classes": {name: one_class() for name in "abc"}} for _ in range(32)], tmp_path)
