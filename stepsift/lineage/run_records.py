"""Run records: one JSON file for each run, which names everything that it read and stored."""

import io
import logging
import secrets
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, model_validator
from ruamel.yaml import YAML

from stepsift.errors import StepsiftError, format_suggestion
from stepsift.settings import Settings
from stepsift.settings.file import iterate_fields, override_settings
from stepsift.utils.console import format_count
from stepsift.utils.redaction import MASK, redact
from stepsift.utils.storage import read_json, write_json
from stepsift.workspace.locks import is_workspace_locked
from stepsift.workspace.paths import Workspace
from stepsift.workspace.versioning import parse_dvc_lock

logger = logging.getLogger(__name__)

Status = Literal["running", "completed", "failed", "cancelled", "crashed"]


class RunRecord(BaseModel):
    id: str = Field(pattern=r"^[\w-]+$")
    status: Status = "running"
    started: datetime
    ended: datetime | None = None
    until: str | None = None
    error: str | None = None
    stages: dict[str, dict[str, Any]] = {}
    """Each stage's seconds, and its outcome: ran, restored, skipped or failed."""
    traces_scored: int = 0
    """The number of traces that had a forward pass in this run."""
    traces_reused: int = 0
    traces_selected: int | None = None
    pool: dict[str, Any] = {}
    """sources.json: each pool file with its digest."""
    model: dict[str, Any] = {}
    """The base model's commit, or the digest of its directory."""
    scorer: str | None = None
    """The digest of the scorer's weights."""
    subset: str | None = None
    """The MD5 of subset.jsonl."""
    settings: dict[str, Any] = {}
    """Values by dotted key, with secrets masked."""
    masked_settings: list[str] = []
    """The keys of the settings that held a secret."""
    packages: dict[str, str] = {}
    code: dict[str, str] = {}
    """The code version of each stage."""
    outputs: dict[str, str] = {}
    """The DVC object id of each stored file or directory, by its path relative to the workspace."""
    dvc_lock: str = ""
    prefect_run_id: str | None = None
    mlflow_run_id: str | None = None
    """Null until the run is logged."""
    mlflow_uri: str | None = None
    """Null for the workspace's own database."""
    pushed: bool = False
    dropped: bool = False
    """Whether `stepsift clean` has deleted its files from this workspace."""

    @model_validator(mode="after")
    def _mask_settings(self) -> Self:
        """Mask on creation and on loading, since records of release 0.1.0 can hold quoted secrets."""
        if "masked_settings" not in self.model_fields_set:
            original, self.settings = self.settings, redact(self.settings)
            self.masked_settings = [
                key
                for key, value in self.settings.items()
                # A stored record without the field was masked when it was written.
                if value != original[key] or (self.status != "running" and MASK in str(value))
            ]
        return self

    @classmethod
    def create(cls, **values: Any) -> RunRecord:
        """Return the record of a run that starts now, with a new id."""
        now = datetime.now(UTC)
        return cls(id=f"{now:%Y%m%d-%H%M%S}-{secrets.token_hex(2)}", started=now, **values)

    def mark_ended(self, status: Status, error: str | None = None) -> None:
        self.status, self.error, self.ended = status, error, datetime.now(UTC)

    def get_settings(self) -> Settings:
        """Return the run's settings. Masked ones and those that it predates have their defaults."""
        valid_keys = dict(iterate_fields()).keys() - set(self.masked_settings)
        return override_settings(
            Settings(), {key: value for key, value in self.settings.items() if key in valid_keys}
        )

    def warn_of_masked_settings(self) -> None:
        """Log each setting that `get_settings` cannot reproduce. Call this when saving its result."""
        for key in self.masked_settings:
            logger.warning(
                f"{key} held a secret, which run records do not store, so params.yaml has its default. "
                f"Set it again. The run had: {self.settings[key]}"
            )

    def format_summary(self) -> str:
        """Return one line with the run's status and trace counts."""
        line = f"Run {self.id} {self.status}"
        if self.scorer:
            line += f": {format_count(self.traces_scored, 'trace')} scored, {self.traces_reused:,} reused"
        if self.traces_selected is not None:
            line += f", {self.traces_selected:,} selected"
        return f"{line}."


def dump_record(record: RunRecord) -> dict[str, Any]:
    """Return the record as JSON values, with every secret masked."""
    values = record.model_dump(mode="json")
    return {
        name: _redact_dvc_lock(value) if name == "dvc_lock" else redact(value)
        for name, value in values.items()
    }


@lru_cache(maxsize=1)
def _redact_dvc_lock(lock_text: str) -> str:
    """Mask the parsed values. In the text, YAML's quoting and line folding would hide secrets."""
    lock = parse_dvc_lock(lock_text)
    if (redacted := redact(lock)) == lock:
        return lock_text
    yaml = YAML(typ="safe")
    yaml.default_flow_style = False
    yaml.dump(redacted, stream := io.StringIO())
    return stream.getvalue()


def save_record(workspace: Workspace, record: RunRecord) -> None:
    write_json(dump_record(record), workspace.records / f"{record.id}.json")


def list_runs(workspace: Workspace) -> list[RunRecord]:
    """List all runs, newest first. A run whose process has exited has the status `crashed`."""
    records = []
    for path in workspace.records.glob("[!.]*.json"):
        try:
            records.append(RunRecord.model_validate(read_json(path)))
        except ValueError as error:
            raise StepsiftError(f"The run record {path} is damaged. Delete it, and run again.") from error
    records.sort(key=lambda record: record.started, reverse=True)
    for index, record in enumerate(records):
        if record.status == "running" and (index > 0 or not is_workspace_locked(workspace)):
            record.status = "crashed"
    return records


def list_completed_runs(workspace: Workspace) -> list[RunRecord]:
    """List the completed runs, newest first."""
    return [record for record in list_runs(workspace) if record.status == "completed"]


def find_run(workspace: Workspace, name: str) -> RunRecord:
    """Return a completed run by `latest`, `previous`, its id, or a prefix or suffix of its id."""
    records = list_runs(workspace)
    if name in ("latest", "previous"):
        completed = [record for record in records if record.status == "completed"]
        matches = completed[1:2] if name == "previous" else completed[:1]
        if not matches:
            raise StepsiftError(
                f"There is no {name} run: this workspace has {format_count(len(completed), 'completed run')}."
            )
    else:
        matches = [record for record in records if record.id.startswith(name) or record.id.endswith(name)]
    if len(matches) > 1:
        raise StepsiftError(f"The id {name} matches {len(matches)} runs. `stepsift runs` lists their ids.")
    if not matches:
        suggestion = format_suggestion(name, (record.id for record in records))
        raise StepsiftError(f"There is no run {name}.{suggestion} `stepsift runs` lists them.")
    if matches[0].status != "completed":
        raise StepsiftError(
            f"Run {matches[0].id} is {matches[0].status}. Only completed runs store their files."
        )
    return matches[0]
