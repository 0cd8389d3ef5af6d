"""Filling in a run's record when the run starts and when it ends."""

import platform
from importlib.metadata import version

import pyarrow.compute as pc

from stepsift.lineage.run_records import RunRecord, save_record
from stepsift.lineage.store import DvcStore
from stepsift.settings.file import flatten_settings
from stepsift.utils.manifest import iterate_files
from stepsift.utils.storage import read_json, read_table
from stepsift.workspace.paths import Workspace
from stepsift.workspace.versioning import parse_locked_outputs

_PACKAGES = (
    *("stepsift", "torch", "transformers", "tokenizers", "peft", "accelerate", "math-verify"),
    *("numpy", "pandas", "pyarrow", "scipy", "great-expectations", "dvc", "prefect", "mlflow"),
)


def begin_run(workspace: Workspace, until: str | None, prefect_run_id: str | None) -> RunRecord:
    """Create and save the record of a run that starts now."""
    record = RunRecord.create(
        until=until,
        prefect_run_id=prefect_run_id,
        settings=flatten_settings(workspace.load_settings()),
        packages={"python": platform.python_version()} | {name: version(name) for name in _PACKAGES},
    )
    save_record(workspace, record)
    return record


def finish_run(workspace: Workspace, record: RunRecord, output_names: list[str]) -> None:
    """Complete and save the record of a successful run.

    `output_names` are the outputs of this run's stages. dvc.lock also lists those of stages it did not reach.
    """
    artifacts = workspace.artifacts
    record.dvc_lock = workspace.read_dvc_lock()
    locked_outputs = parse_locked_outputs(record.dvc_lock)
    record.outputs = {name: locked_outputs[name]["md5"] for name in output_names}
    if "fingerprint" in record.stages:
        fingerprints = {path.stem: read_json(path) for path in workspace.fingerprints.glob("[!.]*.json")}
        record.model = fingerprints["score"]["model"]
        record.code = {stage: values["code"] for stage, values in fingerprints.items() if "code" in values}
    if "ingest" in record.stages:
        record.pool = read_json(artifacts.sources)
    if "score" in record.stages:
        scoring = read_json(artifacts.scoring)
        record.scorer = scoring["scorer"]
        # scoring.json describes the run that wrote it, which may be an earlier one.
        record.traces_scored = scoring["traces_scored"] if record.stages["score"]["outcome"] == "ran" else 0
        record.traces_reused = scoring["traces_scored"] + scoring["traces_reused"] - record.traces_scored
    if "select" in record.stages:
        record.subset = record.outputs[workspace.get_relative_path(artifacts.subset)]
        record.traces_selected = pc.sum(read_table(artifacts.selection, ["selected"])["selected"]).as_py()
    _store_untracked_files(workspace, record)
    record.mark_ended("completed")
    save_record(workspace, record)


def _store_untracked_files(workspace: Workspace, record: RunRecord) -> None:
    """Store the run's files that are not outputs of its stages."""
    # Benchmarks inside the workspace, such as the held-out questions, exist nowhere else.
    benchmarks = [workspace.root / name for name in record.settings["evaluate.benchmarks"]]
    images = [image for path in benchmarks for image in path.with_name(f"{path.stem}_images").glob("*")]
    paths = [path for path in (*benchmarks, *images) if path.resolve().is_relative_to(workspace.root)]
    if "select" in record.stages and "report" not in record.stages:
        # A run that stops before the report stage writes the subset's report outside DVC.
        paths += [
            path for output in workspace.artifacts.list_outputs("report") for path in iterate_files(output)
        ]
    store = DvcStore(workspace)
    for path in paths:
        if path.is_file() and path.is_relative_to(workspace.root) and ".." not in path.parts:
            record.outputs[workspace.get_relative_path(path)] = store.add_file(path)
