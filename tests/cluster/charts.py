"""Rendering the chart with no cluster."""

import json
import subprocess

from ruamel.yaml import YAML

from csi_driver import config
from tests.cluster.plane import CHART

LINEAR = {"volumeGroup": "data", "layout": {"type": "linear"}}
SNAPSHOT_API = "--api-versions=snapshot.storage.k8s.io/v1"


def template(values, *options):
    command = ["helm", "template", "headroom", CHART, "--namespace=storage", "--values=-", *options]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def render(values, *options):
    done = template(values, *options)
    assert done.returncode == 0, done.stderr
    documents = filter(None, YAML(typ="safe").load_all(done.stdout))
    return {(each["kind"], each["metadata"]["name"]): each for each in documents}


def node_pod(objects, name="headroom-node"):
    return objects["DaemonSet", name]["spec"]["template"]


def config_of(objects, directory, name="headroom"):
    file = directory / "config"
    file.write_text(objects["ConfigMap", name]["data"]["headroom.json"])
    return config.load(file)
