"""Restoring an earlier run's files, and verifying that they still give its subset."""

import json
from contextlib import chdir
from itertools import zip_longest
from pathlib import Path

import numpy as np

from stepsift.artifacts import Artifacts
from stepsift.errors import StepsiftError
from stepsift.lineage.run_records import RunRecord, dump_record
from stepsift.lineage.store import DvcStore, compute_md5
from stepsift.settings import Settings
from stepsift.settings.file import override_settings, save_settings
from stepsift.utils.manifest import Manifest, iterate_files
from stepsift.utils.storage import read_table, write_json
from stepsift.workspace.ownership import check_not_reserved
from stepsift.workspace.versioning import parse_locked_outputs, parse_locked_stages

# These have one definition, in the papers, so every version computes them alike.
_PAPER_COLUMNS = ["logp", "entropy", "drop", "grace"]


def restore_run(store: DvcStore, record: RunRecord, directory: Path) -> None:
    """Write the run's files into a new or empty directory, which `select`, `explain` and `report` can open."""
    resolved = check_not_reserved(directory, store.workspace.root)
    if resolved.exists() and (not resolved.is_dir() or any(resolved.iterdir())):
        raise StepsiftError(
            f"{directory} is not an empty directory. Choose another, so that nothing is replaced."
        )
    store.checkout({name.removeprefix("artifacts/"): md5 for name, md5 in record.outputs.items()}, resolved)
    save_settings(_get_pinned_settings(record), resolved / "params.yaml")
    write_json(dump_record(record), resolved / "run.json")
    Manifest(resolved).add(list(iterate_files(resolved)))
    record.warn_of_masked_settings()


def _get_pinned_settings(record: RunRecord) -> Settings:
    return override_settings(record.get_settings(), {"model.revision": record.model.get("revision")})


def verify_run(store: DvcStore, record: RunRecord, sample_size: int) -> list[str]:
    """Verify the run, rescoring `sample_size` traces. Return one sentence for each check made or omitted.

    Raises StepsiftError with every problem found.
    """
    files = store.list_files(record.outputs)
    problems = [
        *store.find_damaged_objects(files).values(),
        *_find_altered_copies(store, record),
        *_compare_with_dvc_lock(record),
    ]
    findings = [f"All {len(files):,} stored files have their recorded hashes."]
    if not problems and "score" in record.stages:
        settings = _get_pinned_settings(record)
        with store.open_snapshot(record.outputs) as snapshot, chdir(store.workspace.root):
            if record.subset:
                _verify_selection(record, settings, snapshot.artifacts, findings, problems)
            if sample_size and record.scorer:
                problems += _rescore_sample(settings, snapshot.artifacts, sample_size)
                trace_count = min(sample_size, record.traces_scored + record.traces_reused)
                findings.append(
                    f"The stored scorer gives the stored signals for {trace_count:,} sampled traces."
                )
    if problems:
        raise StepsiftError("\n  ".join([f"Run {record.id} does not verify:", *problems]))
    return findings


def _find_altered_copies(store: DvcStore, record: RunRecord) -> list[str]:
    """Check the workspace's copies of the run's outputs, where dvc.lock says that they are current."""
    workspace = store.workspace
    locked = {name: entry["md5"] for name, entry in parse_locked_outputs(workspace.read_dvc_lock()).items()}
    # A run that stops before the report stage rewrites the report without updating dvc.lock.
    report_names = set(map(workspace.get_relative_path, workspace.artifacts.list_outputs("report")))
    current = {
        name: md5
        for name, md5 in record.outputs.items()
        if locked.get(name) == md5 and name not in report_names
    }
    return [
        f"{name} has been altered in the workspace. `stepsift run` restores it."
        for name, md5 in store.list_files(current).items()
        if (workspace.root / name).exists() and compute_md5(workspace.root / name) != md5
    ]


def _compare_with_dvc_lock(record: RunRecord) -> list[str]:
    """Check that the record names the files that DVC locked for the stages that it ran."""
    problems = [
        f"The record's hash of {output['path']} is not the one in its dvc.lock."
        for name, stage in parse_locked_stages(record.dvc_lock).items()
        for output in stage.get("outs", ())
        if name in record.stages and record.outputs.get(output["path"], output["md5"]) != output["md5"]
    ]
    if record.subset != record.outputs.get("artifacts/subset.jsonl"):
        problems.append("The record's subset digest is not that of its subset.jsonl.")
    return problems


def _verify_selection(
    record: RunRecord, settings: Settings, artifacts: Artifacts, findings: list[str], problems: list[str]
) -> None:
    """Recompute the scores and the selection in place, and append the results to the two lists."""
    from stepsift.tasks.debias import run_debias
    from stepsift.tasks.select import run_select
    from stepsift.workspace.fingerprints import get_stage_code_version

    stored_ids, stored_scores = _read_selected_ids(artifacts), _read_paper_scores(artifacts)
    if len(stored_ids) != record.traces_selected:
        problems.append(
            f"selection.parquet has {len(stored_ids):,} selected traces, not {record.traces_selected}."
        )
    if not _has_records(artifacts, stored_ids):
        problems.append("subset.jsonl does not hold the records of the selected traces.")
    findings.append(f"subset.jsonl holds the records of the {len(stored_ids):,} selected traces, in order.")

    run_debias(settings, artifacts)
    scores = _read_paper_scores(artifacts)
    if scores.shape != stored_scores.shape or not np.allclose(
        scores, stored_scores, atol=1e-5, equal_nan=True
    ):
        problems.append("scores.parquet is not what the stored signals give.")
    findings.append(
        f"The stored signals give the stored {', '.join(_PAPER_COLUMNS)} of all {len(scores):,} traces."
    )

    has_same_code = all(
        record.code.get(stage) == get_stage_code_version(stage) for stage in ("debias", "select")
    )
    try:
        run_select(settings, artifacts)
        ids = _read_selected_ids(artifacts)
        shared_count = len(set(stored_ids) & set(ids))
        difference = f"keeps {shared_count:,} of its {len(stored_ids):,} traces, in an order of its own"
    except StepsiftError as error:
        ids, difference = [], f"fails on it: {str(error).rstrip('.')}"
    if ids == stored_ids:
        findings.append(f"The stored signals give the same {len(ids):,} traces, in order.")
    elif has_same_code:
        problems.append(
            f"selection.parquet is not what the stored signals give. Selecting again {difference}."
        )
    else:
        findings.append(
            f"Not verified: the choice and order of the traces. The run used other selection code or libraries "
            f"(stepsift {record.packages['stepsift']}), and the installed code {difference}."
        )


def _read_selected_ids(artifacts: Artifacts) -> list[str]:
    table = read_table(artifacts.selection, ["id", "selected"])
    return list(table.filter(table["selected"])["id"].to_pylist())


def _read_paper_scores(artifacts: Artifacts) -> np.ndarray:
    table = read_table(artifacts.scores, ["id", *_PAPER_COLUMNS]).sort_by("id").drop_columns("id")
    return np.asarray(table.to_pandas().to_numpy(float, na_value=np.nan))


def _has_records(artifacts: Artifacts, ids: list[str]) -> bool:
    """Return whether subset.jsonl equals a new export of `ids`, apart from the formatting of its JSON."""
    from stepsift.data.export.subset import write_subset

    def normalize_line(line: bytes) -> str:
        return json.dumps(json.loads(line), sort_keys=True)

    export_path = artifacts.subset.with_stem("exported")  # Image paths depend on the directory.
    write_subset(artifacts, ids, export_path)
    with artifacts.subset.open("rb") as stored, export_path.open("rb") as exported:
        try:
            return all(
                stored_line == exported_line or normalize_line(stored_line) == normalize_line(exported_line)
                for stored_line, exported_line in zip_longest(stored, exported, fillvalue=b"")
            )
        except ValueError:
            return False


def _rescore_sample(settings: Settings, artifacts: Artifacts, sample_size: int) -> list[str]:
    from stepsift.scoring.recheck import recheck_signals
    from stepsift.training.scorer import get_scorer_directory

    return recheck_signals(settings, artifacts, get_scorer_directory(settings, artifacts), sample_size)
