"""infra/compose.yaml: validated by Compose, and its services started as plain processes on loopback."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import pytest
from ruamel.yaml import YAML

from stepsift.utils.subprocesses import ProcessGroup
from tests.flows.support import (
    build_environment,
    find_free_port,
    get_executed_stages,
    is_responding,
    query_prefect,
    read_files,
    read_records,
    run_dvc,
    wait_until,
)
from tests.support import run_stepsift

INFRA = Path(__file__).parents[2] / "infra"
PROXY_HOST = "tracking.example.org"
SECRETS = {
    name: secrets.token_hex(12)
    for name in ("POSTGRES_PASSWORD", "PREFECT_PASSWORD", "S3_ACCESS_KEY", "S3_SECRET_KEY")
}


def require_programs(*programs):
    return pytest.mark.skipif(
        not all(map(shutil.which, programs)), reason=f"needs {', '.join(programs)} on PATH"
    )


def render_compose_config(**variables):
    command = ["docker-compose", "-f", INFRA / "compose.yaml", "--env-file", INFRA / "env.example", "config"]
    env = {"PATH": os.environ["PATH"], "WORK_FOLDER": "/srv/stepsift", **variables}
    return subprocess.run([*command, "--format=json"], env=env, capture_output=True, text=True)


@require_programs("docker-compose")
def test_compose_file_is_valid_with_no_default_password_and_ports_on_loopback():
    services = json.loads(render_compose_config(**SECRETS).stdout)["services"]
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {
        "127.0.0.1"
    }
    for name in SECRETS:
        result = render_compose_config(**SECRETS | {name: ""})
        assert result.returncode != 0 and name in result.stderr


def test_cluster_file_follows_the_ray_schema():
    jsonschema = pytest.importorskip("jsonschema")
    ray = find_spec("ray") or pytest.skip("needs Ray")
    schema = json.loads(Path(ray.origin).with_name("autoscaler").joinpath("ray-schema.json").read_bytes())
    cluster = YAML(typ="safe").load(INFRA / "ray-cluster.yaml")
    del cluster["min_workers"]  # Ray's local provider moves it to the node type before it validates.
    jsonschema.validate(cluster, schema)
    # The head starts the workers, and Ray copies a key to it only if the file names one.
    assert "ssh_private_key" in cluster["auth"]


def test_cluster_setup_puts_ray_on_the_path_of_the_shell_that_ray_down_uses(tmp_path):
    command_runner = pytest.importorskip("ray.autoscaler._private.command_runner")
    program = tmp_path / "stepsift-env" / "bin" / "ray"
    program.parent.mkdir(parents=True)
    program.write_text("#!/bin/sh\necho ran $1")
    program.chmod(0o755)
    setup = YAML(typ="safe").load(INFRA / "ray-cluster.yaml")["setup_commands"][0]
    for command in (setup, setup, "ray stop"):
        script = " ".join(command_runner._with_interactive(command))
        options = {"env": {"HOME": str(tmp_path), "PATH": os.defpath}, "start_new_session": True}
        result = subprocess.run(
            script, shell=True, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options
        )
    assert result.stdout.endswith("ran stop\n")
    assert (tmp_path / ".bashrc").read_text().count("stepsift-env") == 1


def test_every_installation_uses_the_constraints():
    dockerfile = (INFRA / "Dockerfile").read_text()
    setup = YAML(typ="safe").load(INFRA / "ray-cluster.yaml")["setup_commands"]
    installs = [line for line in (*dockerfile.splitlines(), *setup) if "pip install" in line]
    assert installs and all("constraints.txt" in line or "--no-deps" in line for line in installs)
    copied = {
        name for line in re.findall(r"^COPY (.*) \S+$", dockerfile, re.MULTILINE) for name in line.split()
    }
    assert copied == set(re.findall(r"^!(.*)", (INFRA / "Dockerfile.dockerignore").read_text(), re.MULTILINE))


def find_low_port():
    """SeaweedFS also listens 10,000 above each of its ports."""
    return next(port for port in iter(find_free_port, None) if port < 55_000)


@pytest.fixture
def team(tmp_path):
    """The worker's environment and the ports, with every service of the Compose file running."""
    ports = {port: str(find_low_port()) for port in ("5432", "4200", "5000", "8333", "9333", "8080", "8888")}
    text = json.dumps(
        json.loads(render_compose_config(**SECRETS, MLFLOW_PROXY_HOST=PROXY_HOST).stdout)["services"]
    )
    text = re.sub(r"(?<![\w])(postgres|s3|prefect|mlflow)(?=:\d{4})|0\.0\.0\.0", "127.0.0.1", text)
    text = re.sub(rf"(?<=[:=])({'|'.join(ports)})\b", lambda match: ports[match[1]], text)
    services = json.loads(text.replace("=/data", f"={tmp_path}").replace("/home/stepsift", str(tmp_path)))
    home = {"HOME": str(tmp_path), "PREFECT_HOME": str(tmp_path / "prefect")}

    with ExitStack() as stack:
        data_directory = Path(stack.enter_context(TemporaryDirectory()))
        processes = stack.enter_context(ProcessGroup())
        log = stack.enter_context((tmp_path / "servers.log").open("w"))
        output = {"stdout": log, "stderr": log}

        def start(name, *program):
            service = services[name]
            command = [*program, *service["command"]]
            return processes.start(command, home | service["environment"], cwd=tmp_path, **output)

        # PostgreSQL refuses to run as root.
        owner = {"user": "nobody"} if os.geteuid() == 0 else {}
        if owner:
            shutil.chown(data_directory, "nobody")
        login = services["postgres"]["environment"]
        (data_directory / "password").write_text(login["POSTGRES_PASSWORD"])
        initdb = [
            "initdb",
            "--no-sync",
            "-U",
            login["POSTGRES_USER"],
            "--pwfile=password",
            "-A",
            "scram-sha-256",
            "data",
        ]
        subprocess.run(initdb, cwd=data_directory, check=True, **owner, **output)
        address = ["-h", "127.0.0.1", "-p", ports["5432"]]
        processes.start(
            ["postgres", "-D", "data", "-k", "", *address], {}, cwd=data_directory, **owner, **output
        )
        start("s3", "weed")
        wait_until(lambda: subprocess.run(["pg_isready", *address], **output).returncode == 0)
        psql = ["psql", *address, "-U", login["POSTGRES_USER"], "-f", INFRA / "databases.sql", "postgres"]
        subprocess.run(
            psql, env=build_environment(PGPASSWORD=login["POSTGRES_PASSWORD"]), check=True, **output
        )
        start("prefect")
        start("mlflow")
        for name in ("s3", "prefect", "mlflow"):
            url = re.search(r"http://[^']+", services[name]["healthcheck"]["test"][-1])[0]
            wait_until(lambda url=url: is_responding(url))
        assert start("buckets").wait() == 0
        yield build_environment(**services["worker"]["environment"] | {"HF_HOME": str(tmp_path / "hub")})


@pytest.mark.slow
@require_programs("docker-compose", "weed", "initdb", "postgres", "pg_isready", "psql")
@pytest.mark.extended
def test_flow_runs_against_the_compose_services(team, copy_workspace, first_run, tmp_path):
    workspace = copy_workspace()
    shutil.rmtree(workspace / ".stepsift" / "runs")
    run_dvc(workspace, "remote", "modify", "team", "url", "s3://dvc/week")
    # This ratio keeps the same 22 traces, so nothing is trained again.
    result = run_stepsift("run", workspace, "--set=select.ratio=0.495", env=team)
    (record,) = read_records(workspace)
    assert get_executed_stages(record) == {"select", "report"} and record["pushed"], result.stderr

    prefect, login = team["PREFECT_API_URL"], tuple(team["PREFECT_API_AUTH_STRING"].split(":"))
    assert httpx.post(f"{prefect}/flow_runs/filter", trust_env=False).status_code == 401
    flow_runs = query_prefect(prefect, "flow_runs", auth=login)
    assert [(run["id"], run["state_type"]) for run in flow_runs] == [(record["prefect_run_id"], "COMPLETED")]
    download = "import mlflow; mlflow.artifacts.download_artifacts('models:/stepsift/1', dst_path='model')"
    subprocess.run([sys.executable, "-c", download], cwd=tmp_path, env=team, check=True)
    weights = first_run.files["models/selected-0/model.safetensors"]
    assert (tmp_path / "model" / "model.safetensors").read_bytes() == weights

    run_stepsift("clone", "s3://dvc/week", tmp_path / "clone", env=team)
    assert read_files(tmp_path / "clone" / "artifacts") == read_files(workspace / "artifacts")
    assert httpx.get(f"{team['AWS_ENDPOINT_URL']}/dvc", trust_env=False).status_code == 403

    logged = httpx.get(
        f"{team['MLFLOW_TRACKING_URI']}/api/2.0/mlflow/runs/get?run_id={record['mlflow_run_id']}",
        trust_env=False,
    )
    # A proxy passes on its own name, and the UI's searches are POST requests from that origin.
    search = f"{team['MLFLOW_TRACKING_URI']}/ajax-api/2.0/mlflow/experiments/search"
    for host, expected in {PROXY_HOST: 200, "other.example.org": 403}.items():
        headers = {"Host": host, "Origin": f"https://{host}"}
        assert (
            httpx.post(search, json={"max_results": 1}, headers=headers, trust_env=False).status_code
            == expected
        )
    assert logged.json()["run"]["info"]["status"] == "FINISHED"
    outputs = [result.stdout, result.stderr, logged.text, (tmp_path / "servers.log").read_text()]
    outputs += [json.dumps(query_prefect(prefect, what, auth=login)) for what in ("logs", "artifacts")]
    all_bytes = b"".join([*map(str.encode, outputs), *read_files(workspace).values()])
    # SeaweedFS logs the access key, which is a user's name.
    assert [name for name, value in SECRETS.items() if value.encode() in all_bytes] in (
        [],
        ["S3_ACCESS_KEY"],
    )
