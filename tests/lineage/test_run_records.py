import pytest

from stepsift.errors import StepsiftError
from stepsift.lineage.run_records import RunRecord, find_run
from stepsift.utils.storage import write_json
from stepsift.workspace.paths import Workspace


def test_latest_and_previous_count_only_completed_runs(tmp_path):
    workspace = Workspace(tmp_path)

    def add_run(status):
        record = RunRecord.create(status=status)
        write_json(record.model_dump(mode="json"), workspace.records / f"{record.id}.json")
        return record.id

    with pytest.raises(StepsiftError, match="no latest run: this workspace has 0 completed runs"):
        find_run(workspace, "latest")
    first = add_run("completed")
    add_run("failed")
    with pytest.raises(StepsiftError, match=r"no previous run: this workspace has 1 completed run\."):
        find_run(workspace, "previous")
    second = add_run("completed")
    assert [find_run(workspace, name).id for name in ("previous", "latest")] == [first, second]
