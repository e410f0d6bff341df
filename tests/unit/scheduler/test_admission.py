"""What the controller admits, holds and publishes, from objects as the API gives them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from csi_driver.kubernetes.controller import detours
from csi_driver.kubernetes.controller.admission import Admission
from csi_driver.kubernetes.controller.pods import WaitingPods
from csi_driver.kubernetes.ledger import cached
from csi_driver.kubernetes.ledger.fit import Until
from tests import api_objects as api
from tests.api_objects import class_report, lease
from tests.pools import GIB, MIB
from tests.unit.scheduler.cluster import LONG_AGO, Cluster


def key(name):
    return "default", name


class Controller(Cluster):
    """By default, node `a` has 1Gi."""

    def __init__(self, *items):
        super().__init__(lease("a", main=class_report(GIB)), *items)
        self.pods = WaitingPods()
        self.restart()

    def restart(self):
        self.admission = Admission(self.extender.ledger, self.pods)
        self.detours = detours.Detours(self.extender.ledger, self.admission)

    def schedule(self, name, *mib, node="a", **spec):
        claims = self.submit(name, *(each * MIB for each in mib), node=node, **spec).claims
        self.wait(name, *claims)
        return claims

    def wait(self, pod, *claims):
        self.pods.update(cached.Pod, {key(pod): cached.Pod("", claims)})

    def reason(self, claim, node="a"):
        refusal = self.admission.admit(key(claim), node)
        return refusal and refusal.reason


def test_a_pod_s_claims_must_fit_together_and_others_that_were_not_admitted_do_not_count():
    it = Controller()
    it.schedule("big", 600, 600)
    it.schedule("first", 400, 400)
    it.schedule("second", 400, 400)
    assert it.reason("big1") == "for its pod's 2 claims, class main needs 1200Mi, and has 1Gi of 1Gi free"
    assert it.reason("first0") is None
    assert "has 224Mi" in it.reason("second0")
    assert it.reason("first1") is None


def test_a_single_claim_is_left_to_its_node_unless_it_could_take_a_pod_s_room():
    it = Controller()
    it.schedule("alone", 2000)
    assert it.reason("alone0") is None
    it.admission.release(key("alone0"), "a")
    it.schedule("pair", 400, 400)
    it.schedule("thief", 300)
    assert it.reason("pair0") is None
    assert "has 224Mi" in it.reason("thief0")


@pytest.mark.parametrize("known_from", ["the report", "the API"])
def test_a_pod_that_has_a_volume_keeps_its_room_over_a_restart(known_from):
    it = Controller()
    it.schedule("pair", 400, 400)
    it.schedule("thief", 300)
    made = lease("a", main=class_report(GIB, {"pair0": 400 * MIB}))
    it.put(made if known_from == "the report" else api.volume("pair0", "400Mi", "a"))
    assert "has 224Mi" in it.reason("thief0")
    assert it.reason("pair1") is None


def test_a_pod_s_claims_never_go_to_two_nodes():
    it = Controller(lease("b", main=class_report(GIB)))
    it.schedule("pair", 4, 4)
    it.put(api.claim("pair1", "4Mi", node="b"))
    assert it.reason("pair0") is None
    assert it.reason("pair1", "b") == "its pod's claim pair0 is on node a"
    it.admission.release(key("pair1"), "b")
    assert it.admission.held_on(key("pair1")) == "a"


def test_room_that_a_wipe_or_a_copy_will_give_back_counts():
    it = Controller(lease("a", main=class_report(GIB, available=100 * MIB, returning=700 * MIB)))
    it.schedule("pair", 400, 400)
    assert it.reason("pair0") is None


def test_classes_that_share_disks_wait_for_each_other_s_pods():
    shared = {"main": class_report(GIB, shares_with=("other",)), "other": class_report(GIB)}
    it = Controller(lease("a", **shared))
    for name in ("first", "second"):
        it.schedule(name, 4, 4)
    assert it.reason("first0") is None
    assert it.admission.admit(key("second0"), "a").until is Until.REPORT


def test_a_populator_s_claim_takes_the_room_that_is_held_for_the_one_it_fills():
    it = Controller()
    source = {"apiGroup": "cdi.kubevirt.io", "kind": "VolumeImportSource", "name": "import"}
    prime = f"prime-{api.uid_of('disk')}"
    it.put(api.claim("disk", "800Mi", node="a", dataSourceRef=source), api.claim("log", "100Mi", node="a"))
    it.put(api.claim(prime, "800Mi", node="a"))
    it.wait("vm", key("disk"), key("log"))
    assert it.reason("log") is None
    assert it.reason(prime) is None


def with_an_old_volume(**settings):
    old = api.volume("old", "100Mi", "a", created=LONG_AGO), api.claim("old", "100Mi", node="a", bound=True)
    return Controller(*old, lease("a", main=class_report(GIB, {"old": 100 * MIB}, **settings)))


def test_a_growth_or_a_snapshot_waits_only_while_it_would_take_a_pod_s_room():
    def waits(*sizes):
        return [it.admission.would_take_held_room("a", api.lv_name_of("old"), each) for each in sizes]

    it = with_an_old_volume()
    it.schedule("pair", 420, 420)
    assert it.reason("pair0") is None
    assert waits(184 * MIB, 185 * MIB, None) == [False, True, True]
    it.admission.release(key("pair0"), "a")
    assert waits(185 * MIB, None) == [False, False]


@pytest.mark.parametrize("selected", ["a", None])
def test_a_pod_that_has_a_volume_and_whose_other_claims_do_not_fit_closes_no_node(selected):
    it = with_an_old_volume()
    it.wait("hopeless", key("old"), *it.submit("more", "500Mi", "500Mi", node=selected).claims)
    assert it.reason("more0")
    it.schedule("pair", 400, 400)
    assert it.reason("pair0") is None


def test_a_pod_that_no_scheduler_places_holds_nothing_beside_its_old_volume():
    it = with_an_old_volume(shares_with=("other",))
    it.wait("pending", key("old"), *it.submit("more", "500Mi").claims)
    it.schedule("pair", 400, 400)
    assert it.reason("pair0") is None


def test_a_pod_may_have_a_claim_and_its_clone():
    source = {"kind": "PersistentVolumeClaim", "name": "first"}
    it = Controller(
        api.claim("first", "4Mi", node="a"), api.claim("clone", "4Mi", node="a", dataSource=source)
    )
    it.wait("pod", key("first"), key("clone"))
    assert it.reason("first") is None


def test_a_claim_waits_for_its_pod_s_other_claim_to_show():
    it = Controller(api.claim("first", "4Mi", node="a"))
    it.wait("pod", key("first"), key("late"))
    assert it.admission.admit(key("first"), "a").until is Until.REPORT


@given(st.lists(st.lists(st.integers(1, 100), min_size=1, max_size=3), min_size=2, max_size=8), st.data())
def test_in_any_order_and_through_restarts_a_pod_gets_all_its_volumes_or_none(pods, data):
    it, made = Controller(), {}
    claims = [it.schedule(f"pod{n}-", *(4 * each for each in sizes)) for n, sizes in enumerate(pods)]
    for _, name in data.draw(st.permutations([each for pod in claims for each in pod])):
        size = it.extender.ledger.claims.all[key(name)].size_bytes
        if it.reason(name) is None and sum(made.values()) + size <= GIB:
            made[name] = size
            it.put(lease("a", main=class_report(GIB, made)))
        else:
            it.admission.release(key(name), "a")
        if data.draw(st.booleans()):
            it.restart()
    assert made
    assert all(len({name in made for _, name in pod}) == 1 for pod in claims)


def test_a_detour_bars_the_nodes_that_are_too_small_for_a_while(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(detours.time, "monotonic", lambda: now[0])
    it = Controller(lease("b", main=class_report(GIB)), lease("c", main=class_report(2 * GIB)))
    claims = it.schedule("pair", 500, 600, node=None)

    def limits():
        return [it.detours.largest_claim(node, "main") for node in "abc"]

    it.detours.begin(claims, None)
    assert limits() == [600 * MIB - 1] * 2 + [None]
    assert it.detours.largest_claim("a", "other") is None
    now[0] += detours.DETOUR_SECONDS + 1
    it.detours.begin(claims, None)
    assert limits() == [None] * 3
    now[0] += detours.DETOUR_SECONDS
    it.detours.begin(claims, None)
    assert limits()[0]
    assert it.reason("pair0", "c") is None
    assert limits() == [None] * 3


def test_a_pod_that_fits_nowhere_bars_nothing_and_none_bars_an_earlier_one():
    it = Controller(lease("b", main=class_report(2 * GIB)), lease("c", main=class_report(3 * GIB)))
    it.detours.begin(it.schedule("hopeless", 1000, 1000, 1000, 1000, node=None), None)
    assert it.detours.largest_claim("a", "main") is None
    it.detours.begin(it.schedule("early", 900, 900, node=None), None)
    it.detours.begin(it.schedule("late", 800, 800, 800, node=None), None)
    assert [it.detours.largest_claim(node, "main") for node in "abc"] == [800 * MIB - 1, None, None]
