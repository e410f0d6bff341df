"""The calls that the kubelet and the health monitor repeat for every volume, and what they cost others."""

import itertools
import signal
import statistics
import subprocess
import sys
import time
from collections import defaultdict

import grpc

from csi_proto import csi_pb2 as csi
from csi_proto import csi_pb2_grpc
from tests.bench.calls import timed

ROUNDS = 400
# 200 volumes, each once a minute, would be 3.3 calls a second.
POLLS_A_SECOND = 20


def _requests(driver, id_):
    where = {"volume_id": id_, "volume_path": str(driver.target(id_))}
    return {
        "Probe": csi.ProbeRequest(),
        "NodeGetVolumeStats": csi.NodeGetVolumeStatsRequest(**where),
        "NodeGetVolumeHealth": csi.NodeGetVolumeHealthRequest(volume_id=id_),
        "ControllerGetVolumeHealth": csi.ControllerGetVolumeHealthRequest(volume_id=id_),
        "ControllerGetVolume": csi.ControllerGetVolumeRequest(volume_id=id_),
        "NodeGetStorageHealth": csi.NodeGetStorageHealthRequest(),
    }


def beside_an_empty_call(driver, ids):
    samples = defaultdict(list)
    for id_ in itertools.islice(itertools.cycle(ids), ROUNDS):
        for method, request in _requests(driver, id_).items():
            timed(samples[method], driver.methods[method], request)
    for _ in range(5):
        timed(samples["ControllerListVolumeHealth"], driver.call, "ControllerListVolumeHealth")
    empty = statistics.median(samples["Probe"])
    for method, each in samples.items():
        print(f"  {method:28} {statistics.median(each):8.2f} ms {statistics.median(each) / empty:6.2f}")


def _poll():
    """In a process of its own, so that the timed client does not wait for its interpreter."""
    endpoint, pause, *requests = sys.argv[1:]
    ask = csi_pb2_grpc.NodeStub(grpc.insecure_channel(endpoint)).NodeGetVolumeStats
    print(flush=True)
    for request in itertools.cycle(
        map(csi.NodeGetVolumeStatsRequest.FromString, map(bytes.fromhex, requests))
    ):
        ask(request)
        time.sleep(float(pause))


def capacity_while_polled(ours, ids):
    requests = [_requests(ours.driver, id_)["NodeGetVolumeStats"].SerializeToString().hex() for id_ in ids]
    for how, pause in ((f"{POLLS_A_SECOND} times a second", 1 / POLLS_A_SECOND), ("without a pause", 0)):
        command, samples = (
            [sys.executable, "-m", __name__, ours.driver.endpoint, str(pause), *requests],
            defaultdict(list),
        )
        with subprocess.Popen(command, stdout=subprocess.PIPE) as poller:
            poller.stdout.readline()
            for polled in (False, True) * 4:
                poller.send_signal(signal.SIGCONT if polled else signal.SIGSTOP)
                for _ in range(ROUNDS // 4):
                    time.sleep(0.005)
                    timed(samples[polled], ours.capacity)
            assert poller.poll() is None
            poller.kill()
        idle, busy = (statistics.median(samples[polled]) for polled in (False, True))
        print(f"  GetCapacity {idle:.2f} ms; with stats asked {how}, {busy:.2f} ms: {busy / idle:.2f}")


if __name__ == "__main__":
    _poll()
