"""Scheduling, retries and logging, with shell commands as the stages."""

import pytest

from stepsift.errors import StepsiftError
from tests.flows.support import (
    get_outcomes,
    query_prefect,
    read_records,
    run_dvc,
    wait_until,
    write_shell_workspace,
)

pytestmark = pytest.mark.slow


def build_wait_command(*paths):
    condition = " -a ".join(f"-e {path}" for path in paths)
    return f"for _ in $(seq 600); do test {condition} && break; sleep 0.05; done; test {condition}"


def test_own_stage_is_recorded_as_ran_then_skipped_then_restored(tmp_path, run_flow, prefect_url):
    (tmp_path / "input").write_text("text")
    commands = ["echo $DVC_STAGE --api-key hunter2hunter2", "cp input output"]
    write_shell_workspace(tmp_path, {"copy": {"cmd": commands, "deps": ["input"], "outs": ["output"]}})
    first, second = run_flow(tmp_path), run_flow(tmp_path)
    (tmp_path / "output").unlink()
    outcomes = [get_outcomes(record)["copy"] for record in (first, second, run_flow(tmp_path))]
    assert outcomes == ["ran", "skipped", "restored"]
    assert (tmp_path / "output").read_text() == "text"
    assert "up to date" in run_dvc(tmp_path, "status")

    query = {"logs": {"flow_run_id": {"any_": [first["prefect_run_id"]]}, "text": {"query": "api-key"}}}
    (log,) = wait_until(lambda: query_prefect(prefect_url, "logs", query))
    assert log["message"] == "copy --api-key ***" and log["task_run_id"]


def test_only_transient_errors_are_retried(tmp_path, run_flow, monkeypatch):
    monkeypatch.setattr("stepsift.flows.dispatcher.RETRY_DELAYS_SECONDS", [0.0] * 3)
    stages = {
        "flaky": {"cmd": "echo >> tries; test $(wc -l < tries) = 2 || exit 75; touch a", "outs": ["a"]},
        "broken": {"cmd": "echo >> failures; exit 3", "deps": ["a"], "outs": ["b"]},
        "after": {"cmd": "touch c", "deps": ["b"], "outs": ["c"]},
    }
    with pytest.raises(StepsiftError, match=r"broken failed: .* status 3"):
        run_flow(write_shell_workspace(tmp_path, stages))
    assert [len((tmp_path / name).read_text()) for name in ("tries", "failures")] == [2, 1]
    assert get_outcomes(read_records(tmp_path)[0]) == {"flaky": "ran", "broken": "failed"}
    assert "flaky:" in (tmp_path / "dvc.lock").read_text()


def test_retry_does_not_restore_the_outputs_of_earlier_inputs(tmp_path, run_flow, monkeypatch):
    monkeypatch.setattr("stepsift.flows.dispatcher.RETRY_DELAYS_SECONDS", [0.0])
    command = "if test -e fail; then rm fail; exit 75; fi; cp input output"
    write_shell_workspace(tmp_path, {"copy": {"cmd": command, "deps": ["input"], "outs": ["output"]}})
    (tmp_path / "input").write_text("old")
    run_flow(tmp_path)
    (tmp_path / "input").write_text("newer")
    (tmp_path / "fail").touch()
    run_flow(tmp_path)
    assert (tmp_path / "output").read_text() == "newer"


def test_running_stages_finish_after_a_failure(tmp_path, run_flow):
    stages = {
        "broken": {"cmd": "touch failed; exit 1"},
        "slow": {"cmd": f"{build_wait_command('failed')} && sleep 0.5 && touch a", "outs": ["a"]},
    }
    with pytest.raises(StepsiftError, match="broken failed"):
        run_flow(write_shell_workspace(tmp_path, stages))
    assert get_outcomes(read_records(tmp_path)[0]) == {"broken": "failed", "slow": "ran"}


def test_arms_share_the_gpus_and_no_stage_waits_behind_a_slow_arm(tmp_path, run_flow):
    def build_stage(name, device, command="true", deps=()):
        gpus = "$CUDA_VISIBLE_DEVICES"
        command = f"mkdir gpu{gpus} && {command} && echo {gpus} > {name} && rmdir gpu{gpus}"
        return {"cmd": command, "deps": list(deps), "outs": [name], "meta": {"device": device}}

    # train_a ends only after evaluate_b, which comes after evaluate_a in the file.
    stages = {
        "prepare": {"cmd": "touch data", "outs": ["data"]},
        "whole": build_stage("whole", "all", "test ! -e base", ["data"]),
        "base": build_stage("base", "slot"),
        "train_a": build_stage("train_a", "slot", build_wait_command("evaluate_b"), ["whole"]),
        "train_b": build_stage("train_b", "slot", deps=["whole"]),
        "evaluate_a": build_stage("evaluate_a", "slot", deps=["train_a"]),
        "evaluate_b": build_stage("evaluate_b", "slot", deps=["train_b"]),
    }
    run_flow(write_shell_workspace(tmp_path, stages), "--set=sft.processes=2", CUDA_VISIBLE_DEVICES="4,5,6,7")
    gpus = {name: (tmp_path / name).read_text().strip() for name in ("whole", "train_a", "train_b")}
    assert gpus == {"whole": "4,5,6,7", "train_a": "6,7", "train_b": "4,5"}
