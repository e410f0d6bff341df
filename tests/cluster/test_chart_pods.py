"""Where the pods run and what they carry, with no cluster: node pools, taints and the usual values."""

import itertools
import random
import re

import pytest

from tests.cluster.charts import LINEAR, config_of, node_pod, render, template
from tests.pools import MIRROR

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
LINUX = {"kubernetes.io/os": "linux"}
WORKLOADS = ("node", "controller", "scheduler")


def pool(name, selector=None, **settings):
    return {"name": name, "nodeSelector": {"kind": name} if selector is None else selector, **settings}


def with_pools(*pools, **values):
    return {"volumeGroup": "data", "nodePools": list(pools), **values}


def pods_of(objects):
    return {
        name.removeprefix("headroom-"): each["spec"]["template"]
        for (kind, name), each in objects.items()
        if kind in ("DaemonSet", "Deployment")
    }


def meets(labels, expressions):
    return all(
        (labels.get(each["key"]) in each["values"]) == (each["operator"] == "In") for each in expressions
    )


def selects(selector, labels):
    is_subset = selector.get("matchLabels", {}).items() <= labels.items()
    return is_subset and meets(labels, selector.get("matchExpressions", []))


def may_run(spec, labels):
    required = spec["affinity"].get("nodeAffinity", {}).get(REQUIRED)
    allowed = not required or any(
        term and meets(labels, term["matchExpressions"]) for term in required["nodeSelectorTerms"]
    )
    return allowed and spec["nodeSelector"].items() <= labels.items()


@pytest.mark.parametrize("seed", range(8))
def test_each_node_gets_the_driver_of_the_first_pool_that_matches_and_no_other(seed):
    chance, keys, selectors = random.Random(seed), "abcd", []
    for _ in range(8):
        selector = {key: chance.choice("12") for key in chance.sample(keys, chance.randint(1, 3))}
        if not any(each.items() <= selector.items() for each in selectors):
            selectors.append(selector)
    terms = [
        {"matchExpressions": [{"key": key, "operator": operator, "values": ["1"]}]}
        for key, operator in (("a", "NotIn"), ("b", "In"))
    ]
    affinity = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [*terms, {}]}}} if seed % 2 else {}
    pools = [pool(f"p{number}", each, classes={"a": LINEAR}) for number, each in enumerate(selectors)]
    has_top = seed < 6
    values = with_pools(*pools, node={"affinity": affinity}, volumeGroup="data" if has_top else "")
    pods = pods_of(render(values))
    order = [(f"node-{each['name']}", each["nodeSelector"]) for each in pools] + [("node", {})] * has_top
    drivers = {name: pod["spec"] for name, pod in pods.items() if name.startswith("node")}
    for system, *chosen in itertools.product(("linux", "windows"), *[("1", "2", None)] * len(keys)):
        labels = dict(zip(keys, chosen, strict=True)) | {"kubernetes.io/os": system}
        matching = [name for name, selector in order if selector.items() <= labels.items()]
        expected = matching[:1] if may_run({"affinity": affinity, "nodeSelector": LINUX}, labels) else []
        assert [name for name, spec in drivers.items() if may_run(spec, labels)] == expected, labels


def test_each_workload_selects_only_its_own_pods_and_all_drivers_are_found_together():
    metrics = {"enabled": True, "podMonitor": {"enabled": True}}
    objects = render(with_pools(pool("one"), pool("two"), metrics=metrics))
    pods = pods_of(objects)

    def found(selector):
        return {name for name, pod in pods.items() if selects(selector, pod["metadata"]["labels"])}

    for (kind, name), each in objects.items():
        if kind in ("DaemonSet", "Deployment"):
            assert found(each["spec"]["selector"]) == {name.removeprefix("headroom-")}
    (apart,) = pods["node"]["spec"]["affinity"]["podAntiAffinity"][REQUIRED]
    network = objects["NetworkPolicy", "headroom-node"]["spec"]
    for selector in (
        {"matchLabels": {"app.kubernetes.io/component": "node"}},
        objects["PodMonitor", "headroom"]["spec"]["selector"],
        apart["labelSelector"],
        network["podSelector"],
    ):
        assert found(selector) == {"node", "node-one", "node-two"}
    assert found(network["ingress"][0]["from"][0]["podSelector"]) == {"controller"}


@pytest.mark.parametrize("metrics_port", [9810, 9811])
def test_only_the_port_for_the_controller_is_closed_to_others(metrics_port):
    objects = render(with_pools(metrics={"enabled": True, "port": metrics_port}))
    driver = node_pod(objects)["spec"]["containers"][0]
    ports = {each["name"]: {"port": each["containerPort"]} for each in driver["ports"]}
    closed, others = objects["NetworkPolicy", "headroom-node"]["spec"]["ingress"]
    assert closed["ports"] == [ports["peer"]]
    assert others == {"ports": [ports["health"], ports["metrics"]]}
    assert ports["peer"] not in others["ports"]
    assert f"--peer-address=[$(POD_IP)]:{ports['peer']['port']}" in driver["args"]
    assert "NetworkPolicy" not in str(render(with_pools(networkPolicy={"enabled": False})))


def test_the_controller_runs_where_the_drivers_may_unless_it_has_nodes_of_its_own():
    def may_run_on(labels, **controller):
        values = with_pools(node={"nodeSelector": {"disks": "yes"}}, controller=controller)
        return may_run(pods_of(render(values))["controller"]["spec"], LINUX | labels)

    assert may_run_on({"disks": "yes"})
    assert not may_run_on({"role": "control"})
    assert may_run_on({"role": "control"}, nodeSelector={"role": "control"})
    assert not may_run_on({"disks": "yes"}, nodeSelector={"role": "control"})


def test_a_pool_replaces_what_it_gives_and_inherits_the_rest(tmp_path):
    resources = {"requests": {"cpu": "1"}}
    values = {
        "classes": {"a": LINEAR, "b": LINEAR | {"volumeGroup": "more"}},
        "defaultClass": "b",
        "volumeGroups": {"data": {"disks": ["/dev/top"]}, "more": {"scrubEvery": "1d"}},
        "node": {"location": "top"},
        "nodePools": [
            pool(
                "disks", volumeGroups={"data": {"disks": ["/dev/own"]}}, location="own", resources=resources
            ),
            pool("classes", classes={"a": LINEAR | {"layout": MIRROR}, "c": LINEAR}),
            pool("none", volumeGroups={}, defaultClass="a", location=""),
        ],
    }
    objects = render(values)

    def summary(name):
        found = config_of(objects, tmp_path, f"headroom-node-{name}")
        disks = {group: each.disks for group, each in found.volume_groups.items()}
        driver = node_pod(objects, f"headroom-node-{name}")["spec"]["containers"][0]
        location = re.findall(r"--location=(\w+)", str(driver["args"]))
        return list(found.classes), found.default_class, disks, location, driver["resources"] == resources

    assert summary("disks") == (["a", "b"], "b", {"data": ("/dev/own",)}, ["own"], True)
    assert summary("classes") == (["a", "c"], "a", {"data": ("/dev/top",)}, ["top"], False)
    assert summary("none") == (["a", "b"], "a", {}, [], False)
    assert [name for kind, name in objects if kind == "StorageClass"] == [
        f"headroom-{each}" for each in "abc"
    ]


def test_many_pools_of_one_label_need_one_term():
    pods = pods_of(render(with_pools(*(pool(f"p{number}") for number in range(32)))))
    (term,) = pods["node"]["spec"]["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"]
    assert len(term["matchExpressions"][0]["values"]) == 32
    assert "nodeAffinity" not in pods["node-p31"]["spec"]["affinity"]


def test_only_the_drivers_tolerate_every_taint_and_only_unless_told_otherwise():
    def tolerations(*pools, **values):
        pods = pods_of(render(with_pools(*pools, **values)))
        return {name: pod["spec"]["tolerations"] for name, pod in pods.items()}

    anything, db, edge = (
        {"operator": "Exists"},
        *({"key": key, "operator": "Exists"} for key in ("db", "edge")),
    )
    assert tolerations() == {"node": [anything], "controller": []}
    assert tolerations(node={"tolerateAllTaints": False})["node"] == []
    assert tolerations(resizer={"tolerations": [db]}) == {"node": [anything], "controller": [db]}
    assert tolerations(pool("one", tolerations=[edge]), pool("two"), node={"tolerations": [db]}) == {
        "node": [db],
        "node-one": [edge],
        "node-two": [db],
        "controller": [db, edge],
    }
    *bounded, last = tolerations(node={"tolerations": [anything]})["controller"]
    assert last == anything
    assert {each["key"]: each["tolerationSeconds"] for each in bounded} == {
        "node.kubernetes.io/not-ready": 300,
        "node.kubernetes.io/unreachable": 300,
    }


def test_each_workload_has_its_own_labels_environment_resources_and_priority():
    values = {
        name: {
            "podLabels": {"team": name},
            "podAnnotations": {"note": f"{name}: 1"},
            "env": [{"name": "WHO", "value": name}],
            "resources": {"limits": {"memory": f"{number + 1}Gi"}},
            "priorityClassName": name,
        }
        for number, name in enumerate(WORKLOADS)
    }
    values["scheduler"]["enabled"] = True
    pods = pods_of(render(with_pools(pool("one"), **values)))
    assert len(pods) == len(WORKLOADS) + 1
    for name, pod in pods.items():
        given, main = values[name.removesuffix("-one")], pod["spec"]["containers"][0]
        assert given["podLabels"].items() < pod["metadata"]["labels"].items()
        assert given["podAnnotations"].items() <= pod["metadata"]["annotations"].items()
        assert main["env"][-1:] == given["env"]
        assert main["resources"]["limits"] == given["resources"]["limits"]
        assert pod["spec"]["priorityClassName"] == given["priorityClassName"]


def test_the_resizer_and_the_controller_follow_the_node_s_and_the_sidecars_values():
    sidecars = {"resources": {"limits": {"memory": "1Gi"}}}
    pods = pods_of(render(with_pools(node={"priorityClassName": "high"}, sidecars=sidecars)))
    assert {pod["spec"]["priorityClassName"] for pod in pods.values()} == {"high"}
    assert resizer_in(pods["controller"])["resources"]["limits"] == {"memory": "1Gi"}


def resizer_in(pod):
    return next(each for each in pod["spec"]["containers"] if each["name"] == "resizer")


def test_the_resizer_s_values_reach_its_container_and_its_pod():
    given = {"env": [{"name": "WHO", "value": "resizer"}], "resources": {"limits": {"memory": "2Gi"}}}
    of_pod = {"podLabels": {"a": "1", "b": "1"}, "podAnnotations": {"c": "1"}, "priorityClassName": "high"}
    pod = pods_of(render(with_pools(resizer=given | of_pod, controller={"podLabels": {"b": "2"}})))[
        "controller"
    ]
    assert given.items() <= resizer_in(pod).items()
    assert {"a": "1", "b": "2"}.items() <= pod["metadata"]["labels"].items()
    assert pod["metadata"]["annotations"]["c"] == "1"
    assert pod["spec"]["priorityClassName"] == "high"


@pytest.mark.parametrize(
    ("node", "unavailable"),
    [
        ({"maxUnavailable": "10%"}, "10%"),
        ({"updateStrategy": {"rollingUpdate": {"maxUnavailable": 3}}}, 3),
        ({"updateStrategy": {"type": "OnDelete"}}, None),
    ],
)
def test_the_update_strategy(node, unavailable):
    rolling = {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0, "maxUnavailable": unavailable}}
    strategy = render(with_pools(node=node))["DaemonSet", "headroom-node"]["spec"]["updateStrategy"]
    assert strategy == (rolling if unavailable else {"type": "OnDelete"})


ZONES = [{"matchLabelExpressions": [{"key": "zone", "values": ["a"]}]}]


@pytest.mark.parametrize(
    ("values", "words"),
    [
        (with_pools(pool("a"), pool("a", {"x": "y"})), "two pools named a"),
        (with_pools(pool("Big")), "name"),
        (with_pools({"name": "a"}), "nodeSelector"),
        (with_pools(pool("a", {"kind": "two words"})), "kind"),
        (with_pools(*(pool(f"p{n}") for n in range(33))), "33 pools, and may have 32"),
        (with_pools(*(pool(f"p{n}", {f"a{n}": "", f"b{n}": ""}) for n in range(7))), "more than 64 terms"),
        (
            with_pools(pool("a"), pool("b", {"kind": "a", "x": "y"})),
            "no node is left for nodePools.b: pool a",
        ),
        (with_pools(pool("a", LINUX)), "no node is left for the top-level classes"),
        (with_pools(pool("a", {"kubernetes.io/os": "plan9"})), "nodePools.a.nodeSelector matches no node"),
        ({"nodePools": [pool("a")]}, "nodePools.a.classes: name at least one"),
        (with_pools(pool("a", defaultClass="x")), "nodePools.a.defaultClass: there is no class"),
        ({"defaultClass": "x", "nodePools": [pool("a", classes={"y": LINEAR})]}, 'no class "x" in any pool'),
        (with_pools(pool("a", volumeGroups={"date": {}})), "nodePools.a.volumeGroups.date: no class has it"),
        (
            with_pools(pool("a", classes={"b": LINEAR | {"trimEvery": "0s"}})),
            "nodePools.a.classes.b.trimEvery",
        ),
        (
            with_pools(pool("a", classes={"default": LINEAR | {"encrypted": True}})),
            "pool a and the top level disagree on whether class default is encrypted",
        ),
        (with_pools(pool("a", location="$(NODE_NAME)." + "x" * 190)), "nodePools.a.location may have 253"),
        (with_pools(node={"location": "x" * 254}), "node.location may have 253"),
        (with_pools(node={"podLabels": {"app.kubernetes.io/name": "x"}}), "podLabels cannot set"),
        (with_pools(node={"env": [{"name": "NODE_NAME", "value": "x"}]}), "env cannot set NODE_NAME"),
        (with_pools(node={"updateStrategy": {"rollingUpdate": {"maxSurge": 1}}}), "maxSurge"),
        (with_pools(metrics={"enabled": True, "port": None}), "port"),
        (with_pools(metrics={"enabled": True, "port": 9809}, scheduler={"enabled": True}), "metrics.port"),
        (with_pools(storageClasses={"headroom": {"readBPS": "100"}}), "readBPS is in bytes a second"),
        (with_pools(storageClasses={"headroom": {"allowedTopologies": ZONES}}), "only use the key"),
    ],
)
def test_bad_values_are_refused_by_name(values, words):
    done = template(values)
    assert done.returncode != 0
    assert words in done.stderr
