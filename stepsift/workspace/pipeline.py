"""Writing a workspace's dvc.yaml from the template pipeline.yaml, and migrating one from an earlier version."""

import io
import logging
import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.comments import CommentedMap

from stepsift.errors import StepsiftError
from stepsift.settings import Settings
from stepsift.utils.storage import write_text
from stepsift.workspace.paths import Workspace

logger = logging.getLogger(__name__)

TEMPLATE_PATH = Path(__file__).with_name("pipeline.yaml")

_ADDED_STAGES = ("quality_gate",)
"""Stages that release 0.1.0 lacked. If any other stage is missing from a dvc.yaml, its user removed it."""
_INIT_ONLY_FIELDS = {"pool": ("held_out_share", "max_held_out")}
_LOCKED_WARMUP = re.compile(r"^  warmup:\n(?: {4}.*\n)+", re.MULTILINE)


def render_pipeline() -> str:
    """Return the text of a new workspace's dvc.yaml."""
    return _dump_yaml(_load_template())


def migrate_pipeline(workspace: Workspace) -> None:
    """Update stepsift's stages in dvc.yaml, and keep the scorer of dvc.lock valid.

    The user's own stages and comments stay, as do commands, dependencies, outputs and parameter files that the
    user gave to stepsift's stages. A file that is up to date is not written.
    """
    template, document = _load_template()["stages"], load_pipeline(workspace)
    stages = document["stages"]
    names = [name for name in template if "stepsift stage " in str(stages.get(name, {}).get("cmd"))]
    if not names:
        return
    is_changed = False
    for name in _ADDED_STAGES:
        if name in template and name not in names and "ingest" in names:
            if name in stages:
                raise StepsiftError(
                    f"stepsift now has a stage named {name}. Rename yours in {workspace.pipeline}."
                )
            successors = list(template)[list(template).index(name) + 1 :]
            index = next((index for index, stage in enumerate(stages) if stage in successors), len(stages))
            stages.insert(index, name, template[name])
            is_changed = True
    removed_outputs = tuple(
        path for name in template if name not in stages for path in _list_paths(template[name], "outs")
    )
    for name in names:
        is_changed |= _migrate_stage(stages[name], template[name], removed_outputs)
    if is_changed:
        logger.info(f"Updated stepsift's stages in {workspace.pipeline}.")
        _write_yaml(document, workspace.pipeline)
    if "warmup" in names and workspace.dvc_lock.exists():
        _migrate_locked_warmup(workspace.dvc_lock, template["warmup"]["params"])


def load_pipeline(workspace: Workspace) -> CommentedMap:
    """Parse dvc.yaml with its comments, and check that it is a mapping of stages."""
    try:
        document = _create_yaml().load(workspace.pipeline)
    except (YAMLError, UnicodeError) as error:
        raise StepsiftError(f"{workspace.pipeline} is not a DVC pipeline: {error}") from error
    match document:
        case {"stages": {**stages}} if all(isinstance(stage, dict) for stage in stages.values()):
            return document
    raise StepsiftError(f"{workspace.pipeline} is not a DVC pipeline: `stages` must map names to stages.")


def _load_template() -> CommentedMap:
    document = _create_yaml().load(TEMPLATE_PATH)
    for stage in document["stages"].values():
        if "params" in stage:
            _replace_items(stage["params"], _expand_params(stage["params"]))
    return document


def _expand_params(entries: list[str]) -> list[str]:
    """Replace each section that has settings without an effect on a stage's result by its other keys."""
    params = []
    for entry in entries:
        section: Any = Settings.model_fields[entry].annotation if entry in Settings.model_fields else None
        fields = getattr(section, "model_fields", {})
        omitted = {*getattr(section, "EXECUTION_FIELDS", ()), *_INIT_ONLY_FIELDS.get(entry, ())}
        params += [f"{entry}.{name}" for name in fields if name not in omitted] if omitted else [entry]
    return params


def _migrate_stage(stage: CommentedMap, template: CommentedMap, removed_outputs: tuple[str, ...]) -> bool:
    """Give `stage` the template's settings, and the paths that it lacks. Return whether it changed."""
    is_changed = False
    for key in ("deps", "outs", "metrics"):
        present = _list_paths(stage, key)
        for path, entry in zip(_list_paths(template, key), template.get(key, ()), strict=True):
            if path not in present and not any(_paths_overlap(path, output) for output in removed_outputs):
                stage.setdefault(key, []).append(entry)
                is_changed = True
    custom = [
        entry for entry in stage.get("params", ()) if str(entry).split(".")[0] not in Settings.model_fields
    ]
    if (params := [*template.get("params", ()), *custom]) != list(stage.get("params", ())):
        _replace_items(stage.setdefault("params", []), params)
        is_changed = True
    return is_changed


def _migrate_locked_warmup(lock_path: Path, keys: list[str]) -> None:
    """Record the warm-up's settings under today's `keys`, so that DVC does not retrain the scorer.

    A setting that did not exist when the scorer was trained is recorded with its default.
    """
    # Parsing all of dvc.lock would take a large part of an idle run.
    entry = _LOCKED_WARMUP.search(lock_path.read_text(encoding="utf-8"))
    if entry is None or all(f" {key}:" in entry[0] for key in keys):
        return
    lock = _create_yaml().load(lock_path)
    files = lock["stages"]["warmup"].setdefault("params", {})
    locked, defaults = files.get("params.yaml", {}), Settings().model_dump(mode="json")

    def get_value(key: str) -> Any:
        section, _, name = key.partition(".")
        if key in locked:
            return locked[key]
        return {**defaults[section], **locked.get(section, {})}[name] if name else defaults[section]

    files["params.yaml"] = {key: get_value(key) for key in sorted(keys)}
    _write_yaml(lock, lock_path)


def _list_paths(stage: CommentedMap, key: str) -> list[str]:
    """List the paths under `key`. An entry with options is a mapping from its path."""
    return [entry if isinstance(entry, str) else next(iter(entry)) for entry in stage.get(key, ())]


def _paths_overlap(first: str, second: str) -> bool:
    return Path(first).is_relative_to(second) or Path(second).is_relative_to(first)


def _replace_items(sequence: list[Any], items: list[Any]) -> None:
    """Assign in place, since ruamel.yaml attaches comments to the sequence and to its indices."""
    while len(sequence) > len(items):
        del sequence[0]
    while len(sequence) < len(items):
        sequence.insert(0, None)
    for index, item in enumerate(items):
        sequence[index] = item


def _create_yaml() -> YAML:
    yaml = YAML()
    yaml.preserve_quotes = True
    yaml.width = 120
    yaml.indent(mapping=2, sequence=4, offset=2)
    return yaml


def _dump_yaml(document: CommentedMap) -> str:
    text = io.StringIO()
    _create_yaml().dump(document, text)
    return re.sub(r", +\n", ",\n", text.getvalue())


def _write_yaml(document: CommentedMap, path: Path) -> None:
    write_text(_dump_yaml(document), path.resolve())
