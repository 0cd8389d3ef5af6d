import pyarrow as pa

from stepsift import schemas
from stepsift.artifacts import Artifacts
from stepsift.lineage.diff import explain_changes
from stepsift.prompt import Prompt
from stepsift.utils.storage import write_table


def write_run(directory, traces, selected, rejected=()):
    """Write a run's tables. An id is `question:response`."""
    artifacts = Artifacts.from_score_directory(directory)
    rows = [
        {"id": key, "question_id": key[0], "response": key[2:], "source": "pool", "row": row, "candidate": 0}
        | {"prompt": Prompt.from_question(f"Question {key[0]}?").to_json()}
        for row, key in enumerate(traces, 1)
    ]
    write_table(pa.Table.from_pylist(rows, schemas.TRACES), artifacts.traces)
    write_table(
        pa.Table.from_pylist([{"id": key, "reason": "held_out"} for key in rejected], schemas.REJECTED),
        artifacts.rejected,
    )
    selection = [
        {"id": key, "rank": rank, "selected": key in selected, "why": ""}
        for rank, key in enumerate(traces, 1)
    ]
    write_table(pa.Table.from_pylist(selection), artifacts.selection)
    return artifacts


def get_reasons(old, new, settings):
    return {
        trace["id"]: (trace["change"], trace["reason"])
        for trace in explain_changes(old, new, settings).traces
    }


def test_every_trace_that_moved_has_its_reason_though_rows_shift(tmp_path):
    before = ["a:gone", "b:typo", "c:same", "d:falls", "e:rises", "f:stays", "g:leaks"]
    after = ["h:fresh", "i:filler", "b:fixed", "j:same", "d:falls", "e:rises", "f:stays"]
    old = write_run(tmp_path / "old", before, set(before) - {"e:rises"})
    new = write_run(tmp_path / "new", after, set(after) - {"d:falls", "i:filler"}, rejected=["g:leaks"])
    assert get_reasons(old, new, {}) == {
        "h:fresh": ("entered", "new"),
        "b:fixed": ("entered", "edited"),
        "j:same": ("entered", "edited"),
        "e:rises": ("entered", "promoted"),
        "a:gone": ("left", "removed"),
        "b:typo": ("left", "edited"),
        "c:same": ("left", "edited"),
        "d:falls": ("left", "displaced"),
        "g:leaks": ("left", "removed"),
    }
    changed = get_reasons(old, new, {"select.method": ("sift", "casl")})
    assert {key for key in changed if changed[key][1] == "settings changed"} == {
        "d:falls",
        "e:rises",
        "g:leaks",
    }
    assert get_reasons(old, old, {}) == {}
    assert all(
        trace["question"] == f"Question {trace['id'][0]}?" for trace in explain_changes(old, new, {}).traces
    )
