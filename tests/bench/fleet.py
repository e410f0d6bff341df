"""The controller's memory, and how soon published capacity follows, at 1,000 nodes and 50,000 volumes.

The API server, the controller and the provisioner, with the chart's flags, are real. This process stands in
for the drivers: each has its own key, port and Lease, and answers with made-up figures.
"""

import asyncio
import random
import re
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import grpc
import msgspec

from csi_driver import DRIVER_NAME, TOPOLOGY_KEY
from csi_driver.kubernetes import api as client
from csi_driver.kubernetes import keys, report
from csi_driver.kubernetes.ledger.quantities import bytes_of
from csi_driver.rpc import handlers
from csi_proto import csi_pb2 as csi
from tests import api_objects as api
from tests.cluster.charts import render
from tests.cluster.plane import NAMESPACE, Plane, eventually
from tests.pools import GIB

NODES, VOLUMES_PER_NODE, STORAGE_CLASSES, CHANGES = 1000, 50, 3, 20
NAMES = [f"node-{number}" for number in range(NODES)]
TOTAL = 1024 * GIB
_CAPACITIES = f"/apis/storage.k8s.io/v1/namespaces/{NAMESPACE}/csistoragecapacities"


def sizes_on(node):
    return {f"{node}-{number}": GIB for number in range(VOLUMES_PER_NODE)}


def fill(plane, node):
    driver = {"name": DRIVER_NAME, "nodeID": node, "topologyKeys": [TOPOLOGY_KEY]}
    plane.create("nodes", {"metadata": {"name": node, "labels": {TOPOLOGY_KEY: node}}})
    plane.create("csinodes", {"metadata": {"name": node}, "spec": {"drivers": [driver]}})
    for name, size in sizes_on(node).items():
        claim, volume = api.claim(name, size, node=node, bound=True), api.volume(name, size, node)
        for kind, item in (("persistentvolumeclaims", claim), ("persistentvolumes", volume)):
            metadata = {
                key: value for key, value in item["metadata"].items() if key in ("name", "annotations")
            }
            plane.create(
                kind, {"metadata": metadata, "spec": item["spec"] | {"accessModes": ["ReadWriteOnce"]}}
            )


class IdentityService:
    async def Probe(self, request, context):
        return csi.ProbeResponse()


class ControllerService:
    def __init__(self):
        self.available = dict.fromkeys(NAMES, TOTAL - VOLUMES_PER_NODE * GIB)

    async def GetCapacity(self, request, context):
        size = self.available[request.accessible_topology.segments[TOPOLOGY_KEY]]
        return csi.GetCapacityResponse(
            available_capacity=size, total_capacity=TOTAL, maximum_volume_size={"value": size}
        )


class Drivers:
    def __init__(self, connection):
        self.service, self._api, self._reports = ControllerService(), connection, {}

    async def start(self, controller_certificate):
        self._server = grpc.aio.server(
            handlers=[
                handlers.of(each, lambda method, _: method) for each in (IdentityService(), self.service)
            ]
        )
        for node in NAMES:
            key = keys.new_key(node)
            pair = [(key.private, key.certificate.encode())]
            credentials = grpc.ssl_server_credentials(pair, controller_certificate.encode(), True)
            address = f"127.0.0.1:{self._server.add_secure_port('127.0.0.1:0', credentials)}"
            classes = {"main": api.class_report(TOTAL, sizes_on(node))}
            self._reports[node] = report.Report(node, "main", classes, "", (), address, (key.certificate,))
        await self._server.start()

    async def stop(self):
        await self._server.stop(None)

    async def report(self, node):
        found = self._reports[node]
        main = msgspec.structs.replace(found.classes["main"], available=self.service.available[node])
        found = msgspec.structs.replace(found, classes={"main": main})
        lease = report.lease(node, report.KEY, found, datetime.now(UTC))
        await self._api.apply(f"{report.leases_in(NAMESPACE)}/{node}", lease)

    async def keep_reporting(self):
        while True:
            started = time.monotonic()
            for number, node in enumerate(NAMES):
                await asyncio.sleep(started + report.RENEW_SECONDS * number / NODES - time.monotonic())
                await self.report(node)


async def measure(plane, process):
    connection, published = client.of_kubeconfig(plane.kubeconfig, None), {}

    async def follow():
        async for _, item in connection.watch(_CAPACITIES, resourceVersion="0"):
            node = item["nodeTopology"]["matchLabels"][TOPOLOGY_KEY]
            published[node, item["storageClassName"]] = bytes_of(item["capacity"])

    async def shown(nodes):
        wanted = {
            (node, f"class-{n}"): drivers.service.available[node]
            for node in nodes
            for n in range(STORAGE_CLASSES)
        }
        async with asyncio.timeout(600):
            while not wanted.items() <= published.items():
                await asyncio.sleep(0.1)

    (lease,) = eventually(lambda: plane.list("leases", NAMESPACE, labelSelector=report.CONTROLLER_KEY))
    drivers = Drivers(connection)
    await drivers.start(report.of_controller(lease).certificates[0])
    tasks = [asyncio.create_task(drivers.keep_reporting()), asyncio.create_task(follow())]
    await shown(NAMES)
    await asyncio.sleep(report.RENEW_SECONDS)
    delays, chance, (began, used) = [], random.Random(1), (time.monotonic(), processor_seconds(process))
    for node in chance.sample(NAMES, CHANGES):
        await asyncio.sleep(chance.uniform(0, 5))
        started = time.monotonic()
        drivers.service.available[node] -= GIB
        await drivers.report(node)
        await shown([node])
        delays.append(time.monotonic() - started)
    load = (processor_seconds(process) - used) / (time.monotonic() - began)
    for task in tasks:
        task.cancel()
    await drivers.stop()
    return delays, load


def processor_seconds(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().split()
    return (int(fields[13]) + int(fields[14])) / 100


def provisioner_flags():
    pod = render({"volumeGroup": "data"})["Deployment", "headroom-controller"]["spec"]["template"]["spec"]
    (flags,) = (each["args"] for each in pod["containers"] if each["name"] == "provisioner")
    return [
        each for each in flags if not each.startswith(("--csi-address", "--leader", "--capacity-ownerref"))
    ]


def main():
    with tempfile.TemporaryDirectory(prefix="headroom-fleet-") as directory, Plane(Path(directory)) as plane:
        plane.start().kubectl("create", "namespace", NAMESPACE)
        # They would only work through the made-up objects.
        for program in ("kube-controller-manager", "kube-scheduler"):
            plane.stop(program)
        for number in range(STORAGE_CLASSES):
            settings = {
                "parameters": {"writeIOPS": str(100 + number)},
                "volumeBindingMode": "WaitForFirstConsumer",
            }
            plane.create(
                "storageclasses",
                {"metadata": {"name": f"class-{number}"}, "provisioner": DRIVER_NAME} | settings,
            )
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda node: fill(plane, node), NAMES))

        def start(*command):
            with (plane.directory / f"{command[0]}.log").open("w") as log:
                environment = plane.environment | {"NAMESPACE": NAMESPACE}
                process = subprocess.Popen(command, env=environment, stderr=log)
            plane.callback(process.wait)
            plane.callback(process.kill)
            return process

        controller = start("headroom", "controller", "--endpoint=unix:///run/controller.sock")
        flags = ("--csi-address=/run/controller.sock", "--capacity-ownerref-level=-1", *provisioner_flags())
        start("csi-provisioner", *flags)
        delays, load = asyncio.run(measure(plane, controller))
        peak_kib = int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{controller.pid}/status").read_text())[1])
    print("| nodes | volumes | peak memory | processor | capacity follows, median | at most |")
    times = f"{statistics.median(delays):.1f} s | {max(delays):.1f} s"
    print(f"| {NODES} | {NODES * VOLUMES_PER_NODE} | {peak_kib >> 10} MiB | {load:.0%} | {times} |")


if __name__ == "__main__":
    main()
