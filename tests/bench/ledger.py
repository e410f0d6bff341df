"""The time of a filter call and the memory of `headroom scheduler`, with a large ledger.

The real command reads its ledger from a stand-in for the API server, which only serves lists of made-up
objects, and is called over HTTP as kube-scheduler would call it. Each pod's choice is then sent down the
watch, so holds come and go as in a burst.
"""

import gc
import json
import os
import queue
import random
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import httpx2 as httpx

from tests import api_objects as api
from tests.pools import GIB

VOLUMES_PER_NODE = 50
CALLS = 200
# The API server adds about so much to an object, in managedFields, finalizers and annotations.
PADDING = {"managedFields": [{"fieldsV1": {f"f:field{n}": {} for n in range(60)}}]}


def objects_of(nodes, chance):
    claims, volumes, leases = [], [], []
    for node in nodes:
        sizes = {f"{node}-{n}": chance.randint(1, 30) * GIB for n in range(VOLUMES_PER_NODE)}
        claims += [api.claim(name, size, node=node, bound=True) for name, size in sizes.items()]
        volumes += [api.volume(name, size, node) for name, size in sizes.items()]
        leases.append(api.lease(node, main=api.class_report(1024 * GIB, sizes)))
    # One pod in two is large, and is refused by about half of the nodes.
    claims += [api.claim(f"new{n}-{k}", (1, 120)[n % 2] * GIB) for n in range(CALLS) for k in range(2)]
    for item in claims + volumes:
        item["metadata"] |= PADDING
    return {
        "storageclasses": [api.storage_class("headroom")],
        "persistentvolumeclaims": claims,
        "persistentvolumes": volumes,
        "volumesnapshotcontents": [],
        "volumesnapshots": [],
        "leases": leases,
        "pods": [],
    }


class Lists(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        kind, query = url.path.rpartition("/")[2], parse_qs(url.query)
        self.send_response(200)
        self.end_headers()
        if "watch" in query:
            while True:
                event = {"type": "MODIFIED", "object": self.server.changes[kind].get()}
                self.wfile.write(json.dumps(event).encode() + b"\n")
        items, start = self.server.objects[kind], int(query.get("continue", [0])[0])
        end = start + int(query["limit"][0])
        metadata = {"resourceVersion": "1", "continue": str(end) if end < len(items) else ""}
        self.wfile.write(json.dumps({"metadata": metadata, "items": items[start:end]}).encode())

    def log_message(self, *_):
        pass


def launch(directory, server):
    kubeconfig = Path(directory, "kubeconfig")
    settings = {
        "clusters": [{"name": "x", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
        "users": [{"name": "x", "user": {"token": "none"}}],
        "contexts": [{"name": "x", "context": {"cluster": "x", "user": "x"}}],
        "current-context": "x",
    }
    kubeconfig.write_text(json.dumps(settings))
    headroom = Path(sys.executable).with_name("headroom")
    command = [headroom, "scheduler", "--namespace=headroom", "--listen=127.0.0.1:0"]
    environment = {"KUBECONFIG": str(kubeconfig), "PATH": os.environ["PATH"]}
    return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)


def call(client, verb, arguments, seconds):
    body = json.dumps(arguments)
    started = time.perf_counter()
    response = client.post(verb, content=body)
    seconds.append(time.perf_counter() - started)
    return response.raise_for_status().json()


def measure(node_count):
    nodes = [f"node-{n}" for n in range(node_count)]
    server = ThreadingHTTPServer(("127.0.0.1", 0), Lists)
    server.objects = objects_of(nodes, random.Random(1))
    server.changes = {kind: queue.Queue() for kind in server.objects}
    gc.freeze()  # Or this side's collector would walk all of those objects in the middle of a call.
    threading.Thread(target=server.serve_forever, daemon=True).start()
    filters, scorings = [], []
    with tempfile.TemporaryDirectory() as directory, launch(directory, server) as process:
        try:
            started = time.monotonic()
            address = re.search(r"listens on (\S+)", process.stderr.readline())[1]
            client = httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=60)
            while not client.get("/readyz").is_success:
                assert time.monotonic() - started < 100, "the ledger was not read"
                time.sleep(0.2)
            ready = time.monotonic() - started
            for n in range(CALLS):
                claims = [f"new{n}-{k}" for k in range(2)]
                passed = call(client, "/filter", api.filter_arguments(f"new{n}", claims, nodes), filters)
                if passed := passed["NodeNames"]:
                    scores = call(
                        client, "/prioritize", api.filter_arguments(f"new{n}", claims, passed), scorings
                    )
                    best = max(scores, key=lambda each: each["Score"])["Host"]
                    for claim in claims:
                        chosen = api.claim(claim, (1, 120)[n % 2] * GIB, node=best)
                        server.changes["persistentvolumeclaims"].put(chosen)
            peak_kib = int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])
        finally:
            process.kill()
    server.shutdown()
    assert len(scorings) > CALLS // 2
    times = (
        statistics.median(filters),
        statistics.quantiles(filters, n=100)[98],
        statistics.median(scorings),
    )
    cells = " | ".join(f"{1000 * each:.1f} ms" for each in times)
    return (
        f"| {node_count} | {node_count * VOLUMES_PER_NODE} | {cells} | {peak_kib >> 10} MiB | {ready:.0f} s |"
    )


if __name__ == "__main__":
    print("| nodes | volumes | filter, median | filter, 99th | prioritize, median | peak memory | start |")
    for count in (100, 1000):
        print(measure(count), flush=True)
