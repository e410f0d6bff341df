"""The alert rules and the dashboard's queries, as the chart renders them and as Prometheus evaluates them."""

import json
import re

import pytest

from tests.cluster.plane import run
from tests.cluster.test_chart import node_pod, render

ON = {"enabled": True}
VALUES = {"volumeGroup": "data", "metrics": ON | {"podMonitor": ON, "alerts": ON, "dashboard": ON}}
CLASS = '{node="a", class="safe"}'
VOLUME = '{node="a", class="safe", volume="vol_1.a", namespace="shop", claim="db"}'
WIPE = '{node="a", kind="wipe"}'
GROUP = '{node="a", volume_group="data"}'
REPLACE = '{node="a", volume_group="data", action="replace"}'


def each_minute(labels, **series):
    """For two hours. A value is a number, or promtool's START+STEP."""
    return [
        {
            "series": f"headroom_{name}{labels}",
            "values": f"{value if '+' in str(value) else f'{value}+0'}x120",
        }
        for name, value in series.items()
    ]


def calls(code):
    return each_minute(f'{{node="a", method="CreateVolume", code="{code}"}}', calls_total="0+1")


HEALTHY = [
    *each_minute(
        CLASS, class_total_bytes=100, class_available_bytes=10, class_volumes=8, class_max_volumes=10
    ),
    *each_minute(CLASS, thin_pool_data_ratio=0.8, thin_pool_metadata_ratio=0.8),
    # A class whose group is on other nodes.
    *each_minute('{node="b", class="safe"}', class_total_bytes=0, class_available_bytes=0),
    *each_minute(VOLUME, volume_abnormal=0, volume_lost_legs=0, volume_scrub_progress_ratio=0.5),
    *each_minute(VOLUME, thin_volume_used_bytes=80),
    *each_minute(VOLUME, volume_scrub_end_time_seconds=60, volume_scrub_mismatches=0),
    *each_minute(GROUP, group_missing_disks=0, disk_work_stuck=0, disk_work_remaining_bytes=0),
    *each_minute(REPLACE, disk_work=0),
    *each_minute('{node="a", volume_group="data", action="drain"}', disk_work=0),
    *each_minute(WIPE, jobs=1, job_remaining_bytes="1000+1"),
    *each_minute('{node="a", kind="copy"}', jobs=0, job_remaining_bytes=0),
    *calls("RESOURCE_EXHAUSTED"),
    *each_minute('{node="a", method="CreateVolume", le="1"}', call_seconds_bucket="0+1"),
    *each_minute('{node="a", method="CreateVolume", le="+Inf"}', call_seconds_bucket="0+1"),
]
REPLACING = [
    *each_minute(GROUP, disk_work_remaining_bytes="1000+1"),
    *each_minute(REPLACE, disk_work=1),
]
TROUBLES = [
    ([], []),
    (each_minute(VOLUME, volume_abnormal=1), ["VolumeAbnormal"]),
    (each_minute(GROUP, group_missing_disks=1), ["DiskMissing"]),
    (REPLACING, []),
    (each_minute(REPLACE, disk_work=1) + each_minute(GROUP, disk_work_stuck=1), ["DiskWorkStuck"]),
    (REPLACING + each_minute(GROUP, disk_work_remaining_bytes=1000), ["DiskWorkStalled"]),
    (each_minute(VOLUME, volume_scrub_mismatches=128), ["ScrubFoundMismatches"]),
    (each_minute(CLASS, class_available_bytes=9), ["ClassAlmostFull"]),
    (each_minute(CLASS, class_volumes=9), ["ClassNearVolumeLimit"]),
    (each_minute(CLASS, thin_pool_data_ratio=0.81), ["ThinPoolDataFilling"]),
    (each_minute(CLASS, thin_pool_metadata_ratio=0.96), ["ThinPoolMetadataFilling", "ThinPoolAlmostFull"]),
    (each_minute(WIPE, job_remaining_bytes=1000), ["JobsStalled"]),
    (calls("INTERNAL"), ["CallsFailing"]),
]


@pytest.fixture(scope="module")
def objects():
    return render(VALUES)


@pytest.fixture
def evaluate(objects, tmp_path):
    """Check, after an hour and a half of these series, the samples that each query gives."""

    def evaluate(series, expected):
        (tmp_path / "rules").write_text(json.dumps(objects["PrometheusRule", "headroom"]["spec"]))
        run("promtool", "check", "rules", "--lint-fatal", tmp_path / "rules")
        test = {
            "interval": "1m",
            "input_series": list({each["series"]: each for each in series}.values()),
            "promql_expr_test": [
                {
                    "expr": query,
                    "eval_time": "90m",
                    "exp_samples": [{"labels": x, "value": 1} for x in labels],
                }
                for query, labels in expected.items()
            ],
        }
        (tmp_path / "test").write_text(json.dumps({"rule_files": ["rules"], "tests": [test]}))
        run("promtool", "test", "rules", tmp_path / "test")

    return evaluate


@pytest.mark.parametrize(
    ("trouble", "alerts"), TROUBLES, ids=["+".join(each) or "none" for _, each in TROUBLES]
)
def test_each_trouble_fires_its_alerts_alone(evaluate, trouble, alerts):
    firing = [f'{{alertname="Headroom{name}", node="a"}}' for name in alerts]
    evaluate(HEALTHY + trouble, {'count by (alertname, node) (ALERTS{alertstate="firing"})': firing})


def test_every_alert_has_its_trouble(objects):
    (group,) = objects["PrometheusRule", "headroom"]["spec"]["groups"]
    tried = {f"Headroom{name}" for _, alerts in TROUBLES for name in alerts}
    assert {rule["alert"] for rule in group["rules"]} == tried


def test_every_query_of_the_dashboard_gives_something(objects, evaluate):
    dashboard = json.loads(objects["ConfigMap", "headroom-dashboard"]["data"]["headroom.json"])
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    queries = [re.sub(r"\$\w+", ".*", query.replace("$__rate_interval", "5m")) for query in queries]
    assert queries
    bad_day = [
        *REPLACING,
        *each_minute(GROUP, disk_work_stuck=1),
        *each_minute(VOLUME, volume_abnormal=1, volume_lost_legs=1, volume_scrub_mismatches=128),
    ]
    evaluate(HEALTHY + bad_day, {f"group({each})": ["{}"] for each in queries})


def test_the_pod_monitor_finds_the_driver_s_port(objects):
    monitor, pod = objects["PodMonitor", "headroom"]["spec"], node_pod(objects)
    assert monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    (endpoint,) = monitor["podMetricsEndpoints"]
    assert {"name": endpoint["port"], "containerPort": 9810} in pod["spec"]["containers"][0]["ports"]
