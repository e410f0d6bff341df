"""What a node reports to the extender."""

from datetime import UTC, datetime, timedelta

from hypothesis import assume, given
from hypothesis import strategies as st

from csi_driver.capacity import hints
from csi_driver.capacity.choice import Choice
from csi_driver.kubernetes import keys, report
from csi_driver.kubernetes.ledger import objects, watches
from csi_driver.kubernetes.reporter.contents import sizes_apart
from csi_driver.kubernetes.reporter.lease import lease_of, required_hints
from tests import api_objects as api
from tests.api_objects import class_report, lease
from tests.pools import GIB, LINEAR, MIRROR, striped
from tests.unit import model

LAYOUTS = [LINEAR, MIRROR, striped("striped", 2), striped("raid5", 2)]
LONG_AGO = datetime.now(UTC) - timedelta(hours=1)


@given(st.sampled_from(LAYOUTS), st.lists(st.integers(30, 60), min_size=9, max_size=14), st.data())
def test_volumes_of_the_reported_size_fit_apart_in_any_order(layout, disks, data):
    group = model.Group(disks, {"main": model.storage_class(layout, maxVolumes=16)})
    step = group.figures("main").step
    for steps in data.draw(st.lists(st.integers(1, 15), max_size=6)):
        if steps * step <= group.figures("main").available:
            group.create("main", steps * step)
    volumes = group.volumes["main"]
    if volumes:
        group.delete("main", 0)
    choice = Choice(frozenset(data.draw(st.sets(st.sampled_from(group.disks), max_size=2))))
    offers = list(enumerate(sizes_apart(group.ledger("main"), choice), start=2))
    assume(offers)
    count, largest = data.draw(st.sampled_from(offers[:8]))
    sizes = [largest - step * data.draw(st.integers(0, largest // step - 1)) for _ in range(count)]
    assume(sum(sizes) <= group.ledger("main").room_within(choice))
    for size in sizes:
        assert size <= group.ledger("main").room_within(choice)
        group.create("main", size, choice)
        choice = Choice(choice.barred | {run.disk for run in volumes[-1].runs})


def test_a_node_reports_for_each_set_of_required_hints_once():
    classes = [
        api.storage_class("a", hints="+diskTag=ssd near=@db"),
        api.storage_class("same", hints="+diskTag=ssd", **{"class": "main"}),
        api.storage_class("other", hints="group=x +apart=@x", **{"class": "other"}),
        api.storage_class("wish", hints="diskTag=hdd"),
        api.storage_class("bad", hints="+colour=red"),
        api.storage_class("theirs", "other.example", hints="+diskTag=theirs"),
    ]
    found = {name: list(map(str, each)) for name, each in required_hints(classes, "main").items()}
    assert found == {"main": ["+diskTag=ssd"], "other": ["+apart=@x"]}


def test_the_longest_report_fits_an_annotation():
    listed = report.Listed(api.lv_name_of("x", "snap"), "n" * (report.MAX_NAME_CHARS - 2), 1 << 50)
    longest = report.Hinted(1 << 50, "x" * report.MAX_OBSTACLE_CHARS, (1 << 50,) * report.MAX_APART)
    hinted = {f"{n:{hints.MAX_BYTES}}": longest for n in range(report.MAX_HINTED)}
    classes = {"main": report.ClassReport(volumes=(listed,) * report.MAX_LISTED, hinted=hinted)}
    item = lease_of(
        report.Report("n" * 253, "main", classes, certificates=(keys.new_key("n").certificate,) * 2), LONG_AGO
    )
    assert len(item["metadata"]["annotations"][report.KEY]) < 250 << 10
    assert len(item["metadata"]["name"]) <= 253


def test_a_lease_without_a_report_is_passed_over():
    item = lease("a", main=class_report(GIB))
    item["metadata"]["annotations"][report.KEY] = '{"node": 1}'
    (feed,) = (each for each in watches.feeds("headroom") if each.reader is objects.lease)
    assert "$.node" in feed.read(item).reason


def test_a_report_for_another_node_than_its_lease_s_holder_is_passed_over():
    item = lease("a", main=class_report(GIB))
    item["spec"]["holderIdentity"] = "b"
    (feed,) = (each for each in watches.feeds("headroom") if each.reader is objects.lease)
    assert "b reports for another node" in feed.read(item).reason
