"""Ray against the local engine: equal scores, a killed worker, and throughput on the same cores.

    python -m benchmarks.ray_cluster POOL --model M

It runs in a network namespace that has only loopback, so it needs Linux and `unshare` and `ip`, and a model that
is already downloaded. The cluster has two nodes with one core each.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import psutil

import stepsift
from stepsift.modeling.loading import resolve_model
from stepsift.scoring.executors.ray_cluster import get_private_environment
from stepsift.scoring.signal_cache import SignalCache
from stepsift.tasks import score

ISOLATION_PREFIX = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
SCORES = ["logp", "entropy", "first", "drop", "casl", "grace"]


@contextmanager
def start_two_node_cluster():
    with tempfile.TemporaryDirectory() as home, patch.dict(os.environ, get_private_environment(Path(home))):
        from ray.cluster_utils import Cluster

        node = {"num_cpus": 1, "object_store_memory": 300 << 20}
        cluster = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
        try:
            cluster.add_node(**node)
            yield cluster.address
        finally:
            cluster.shutdown()


def list_actors():
    processes = []
    for process in psutil.Process().children(recursive=True):
        try:
            if "ScoringActor" in " ".join(process.cmdline()):
                processes.append(process)
        except psutil.Error:
            continue
    return processes


def score_pool(pool, model, settings, kill=False):
    """Return the scores, and the observations made as the shards arrived. `kill` kills one worker."""
    observations = {"arrivals": [], "nodes": set(), "listening": set(), "killed": 0}
    add_shard = SignalCache.add_shard

    def observe_shard(cache, signals):
        observations["arrivals"].append(time.monotonic())
        observations["nodes"] |= {actor.ppid() for actor in list_actors()}
        observations["listening"] |= {
            connection.laddr.ip
            for connection in psutil.net_connections("tcp")
            if connection.status == "LISTEN"
        }
        if kill and len(observations["arrivals"]) == 2:
            actor_process = list_actors()[0]
            threading.Timer(0.2, actor_process.kill).start()
            observations["killed"] += 1
        add_shard(cache, signals)

    with patch.object(SignalCache, "add_shard", observe_shard):
        return stepsift.score(pool, model, settings=settings).set_index("id"), observations


def compute_shards_per_second(arrivals):
    """Measure from the second shard, when both workers have started, to the last full one."""
    steady = arrivals[1:-1]
    return (len(steady) - 1) / (steady[-1] - steady[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pool")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument(
        "--cases",
        nargs="+",
        default=["standalone", "cluster", "killed"],
        choices=["standalone", "cluster", "killed"],
    )
    parser.add_argument("--shard-tokens", type=int, help="smaller shards, so that a small pool has many")
    arguments = parser.parse_args()
    if [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] != ["lo"]:
        model = ["--model", str(resolve_model(arguments.model))]
        sys.exit(
            subprocess.call([*ISOLATION_PREFIX, sys.executable, "-m", __spec__.name, *sys.argv[1:], *model])
        )

    if arguments.shard_tokens:
        score.get_tokens_per_shard = lambda *_: arguments.shard_tokens
    common = {"score.dtype": arguments.dtype}
    local, local_observations = score_pool(arguments.pool, arguments.model, common)

    def report_case(case, settings):
        scores, observations = score_pool(
            arguments.pool, arguments.model, common | {"score.engine": "ray"} | settings, case == "killed"
        )
        result = {
            "case": case,
            "traces": len(scores),
            "shards": len(observations["arrivals"]),
            "largest_difference": float((scores[SCORES] - local[SCORES]).abs().max().max()),
            "fraction_of_local_throughput": compute_shards_per_second(observations["arrivals"])
            / compute_shards_per_second(local_observations["arrivals"]),
            "nodes_used": len(observations["nodes"]),
            "workers_killed": observations["killed"],
            "listening_on": sorted(observations["listening"]),
        }
        print(json.dumps(result), flush=True)

    if "standalone" in arguments.cases:
        report_case("standalone", {})
    if cluster_cases := [case for case in arguments.cases if case != "standalone"]:
        with start_two_node_cluster() as address:
            for case in cluster_cases:
                report_case(case, {"ray.address": address})


if __name__ == "__main__":
    main()
