"""Real Ray, in a network namespace that has only loopback."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.ray_cluster import ISOLATION_PREFIX
from stepsift.errors import TransientError
from stepsift.scoring.executors.ray_cluster import start_ray_executor
from stepsift.settings.scoring import RaySettings
from tests.scoring.support import build_pool_rows
from tests.support import write_jsonl


@pytest.mark.slow
@pytest.mark.extended
def test_ray_gives_the_local_scores_on_loopback_even_when_a_worker_is_killed(model_directory, tmp_path):
    if sys.platform != "linux" or subprocess.run([*ISOLATION_PREFIX, "true"], capture_output=True).returncode:
        pytest.skip("needs a network namespace with only loopback")
    pool = write_jsonl(tmp_path / "pool.jsonl", build_pool_rows(0, range(200)))
    options = [pool, "--model", model_directory, "--shard-tokens", "1200", "--cases", "standalone", "killed"]
    command = [*ISOLATION_PREFIX, sys.executable, "-m", "benchmarks.ray_cluster", *options]
    result = subprocess.run(
        command, capture_output=True, text=True, cwd=Path(__file__).parents[2], timeout=600
    )
    assert result.returncode == 0, result.stderr
    standalone, killed = (json.loads(line) for line in result.stdout.splitlines() if line.startswith("{"))
    for case in (standalone, killed):
        assert case["traces"] == 200
        assert case["largest_difference"] < 1e-3
        assert all(address.endswith("127.0.0.1") for address in case["listening_on"])
    assert (killed["nodes_used"], killed["workers_killed"]) == (2, 1)


def test_a_cluster_that_is_down_is_reported_immediately():
    with (
        pytest.raises(TransientError, match="No Ray cluster answers"),
        start_ray_executor(RaySettings(address="127.0.0.1:1")),
    ):
        pass
