"""The fingerprint stage: one file for each later stage, which changes when an input that DVC does not track does."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from stepsift.artifacts import Artifacts
from stepsift.data.readers.digests import FileDigestCache
from stepsift.data.readers.files import expand_paths
from stepsift.evaluation.checks import digest_user_code
from stepsift.scoring.signals import get_score_fingerprint
from stepsift.settings import Settings
from stepsift.settings.selection import is_function_name, resolve_arm
from stepsift.tasks.ingest import get_pool_state
from stepsift.training.scorer import TRAINING_VERSION
from stepsift.utils.storage import write_json
from stepsift.workspace.fingerprints import (
    STAGE_LIBRARIES,
    compute_user_code_version,
    get_model_identity,
    get_stage_code_version,
)
from stepsift.workspace.paths import Workspace


def run_fingerprint(settings: Settings, artifacts: Artifacts) -> None:
    """Write the fingerprints, after saving the state that DVC deletes before it reruns a later stage."""
    # The idle check calls only `compute_fingerprints`, and does without these imports.
    from stepsift.analysis.drift import save_previous_ids
    from stepsift.lineage.store import restore_outputs
    from stepsift.scoring.signal_cache import populate_cache

    workspace = Workspace(Path.cwd())
    # These stages continue from their last outputs: without them, the pool would be rescored or go unchecked.
    restore_outputs(workspace, [artifacts.quality, artifacts.warmup_sample, artifacts.signals])
    populate_cache(artifacts)
    save_previous_ids(artifacts)
    for stage, fingerprint in compute_fingerprints(settings, artifacts).items():
        write_json(fingerprint, workspace.fingerprints / f"{stage}.json")


def compute_fingerprints(settings: Settings, artifacts: Artifacts) -> dict[str, dict[str, Any]]:
    """Return each stage's fingerprint. A file is read only if its size or timestamps have changed."""
    pool = get_pool_state(settings, artifacts)
    digests = FileDigestCache(artifacts.cache / "model_digests.json")
    scorer = get_model_identity(settings.model.name, settings.model.revision, digests)
    student = get_model_identity(*settings.trained_model, digests)
    variants = settings.study.variants
    selects = [
        settings.select,
        *(resolve_arm(arm, settings.select, variants).select for arm in settings.study.arms),
    ]
    targets = sorted({select.targets for select in selects if select.targets})
    selection_inputs = {
        "user_code": _compute_user_code_versions(
            source for select in selects for source in (select.by, select.candidate_score)
        ),
        "targets": [digests.get_digest(file.path) for path in targets for file in expand_paths([path])],
    }
    digests.save()
    inputs: dict[str, dict[str, Any]] = {
        "quality_gate": {"pool": pool["pool"], "images": pool["images"]},
        "ingest": {"pool": pool},
        "validate": {"model": scorer},
        "select": selection_inputs,
        "sft": {"model": student},
        "evaluate": {
            "model": student,
            "benchmarks": pool["benchmarks"],
            "user_code": _compute_user_code_versions([settings.evaluate.grader]),
            "user_files": digest_user_code(settings),
        },
    }
    return {
        **{
            stage: {"code": get_stage_code_version(stage), **inputs.get(stage, {})}
            for stage in STAGE_LIBRARIES
        },
        # These follow stated versions and not their code, since a change to either rescores the pool.
        "warmup": {"version": TRAINING_VERSION, "model": scorer}
        | ({} if settings.score.runs_model else {"skipped": True}),
        "score": {"model": scorer, **get_score_fingerprint(settings)},
    }


def _compute_user_code_versions(sources: Iterable[str | None]) -> dict[str, str]:
    return {
        source: compute_user_code_version(source) for source in sources if source and is_function_name(source)
    }
