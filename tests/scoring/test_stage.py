import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file, save_file

from stepsift.api.audit import audit_proxy
from stepsift.artifacts import Artifacts
from stepsift.errors import StepsiftError
from stepsift.modeling.loading import load_model
from stepsift.modeling.reference import compute_reference_scores
from stepsift.modeling.tokenized_trace import TokenizedTrace
from stepsift.prompt import Prompt
from stepsift.schemas import SIGNALS, SPANS
from stepsift.scoring import signals as signals_module
from stepsift.scoring.executors import local
from stepsift.scoring.job import ScoringJob
from stepsift.scoring.prompts import embed_prompts
from stepsift.scoring.recheck import recheck_signals
from stepsift.scoring.shards import Shards
from stepsift.scoring.signals import build_tokenized_traces, get_score_fingerprint
from stepsift.settings.file import override_settings
from stepsift.tasks import score
from stepsift.utils.storage import list_parts, read_json, read_table, write_table
from tests.support import settings_with

EXTENDED_COLUMNS = ["rank_sum", "brier_sum", "high_entropy_sum", "embedding"]


@pytest.fixture
def pool(validated_pool, tmp_path, monkeypatch):
    settings, artifacts = validated_pool
    monkeypatch.setattr(score, "get_tokens_per_shard", lambda *_: 100)
    return settings, Artifacts.from_score_directory(shutil.copytree(artifacts.root, tmp_path / "out"))


@pytest.fixture
def release_pool(tmp_path):
    """The settings and the score directory of 60 traces that release 0.1.0 scored."""
    with tarfile.open(Path(__file__).parents[1] / "fixtures" / "release-0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    (artifacts_root,) = (path.parent for path in tmp_path.glob("**/scores/scoring.json"))
    settings = settings_with(
        {"model.name": str(artifacts_root.parent / "ws" / "model"), "score.dtype": "float32"}
    )
    return settings, Artifacts.from_score_directory(artifacts_root)


def count_scored(settings, artifacts, **changes):
    """Run the stage with `changes` to the `score` settings, and return the number of traces that it scored."""
    score.run_score(override_settings(settings, {f"score.{key}": changes[key] for key in changes}), artifacts)
    return read_json(artifacts.scoring)["traces_scored"]


def read_signal_bytes(artifacts):
    return [part.read_bytes() for part in list_parts(artifacts.signals)]


def alter_signals(part, column, alter):
    """Replace each value of `column` by `alter(value)`, keeping the part's metadata."""
    table = pq.read_table(part)
    rows = [row | {column: alter(row[column])} for row in table.to_pylist()]
    metadata = {key.decode(): value.decode() for key, value in table.schema.metadata.items()}
    write_table(pa.Table.from_pylist(rows, table.schema), part, metadata)


def test_each_row_gets_the_signals_of_its_trace_and_local_lp_sees_only_a_window(pool, model_directory):
    settings, artifacts = pool
    count_scored(settings, artifacts, local_lp=True, local_lp_window=2)
    model = load_model(model_directory, torch.float32, torch.device("cpu"))
    traces = build_tokenized_traces(read_table(artifacts.spans))
    for trace, row in zip(traces, read_table(artifacts.signals).to_pylist(), strict=True):
        expected = compute_reference_scores(model, trace)
        bounds = list(zip(trace.segment_starts, trace.segment_ends, strict=True))
        assert row["logp_sum"] == pytest.approx(
            [expected.logp[start:end].sum() for start, end in bounds], abs=1e-3
        )
        assert row["opening_logp"][::8] == pytest.approx(expected.logp[trace.segment_starts], abs=1e-4)
        assert row["a_hist"] == pytest.approx(expected.a_hist, abs=1e-4, nan_ok=True)

        (start, end), context_start = bounds[-1], bounds[max(0, len(bounds) - 3)][0]
        tokens = np.concatenate([trace.tokens[: trace.n_prompt], trace.targets[context_start:]])
        window = compute_reference_scores(
            model, TokenizedTrace(tokens, trace.n_prompt, np.array([end - context_start]))
        )
        assert row["local_logp"][-1] == pytest.approx(window.logp[start - context_start :].mean(), abs=1e-4)
    assert count_scored(settings, artifacts) == 0


@torch.no_grad()
def test_ranks_brier_scores_and_embeddings_follow_their_definitions(pool, model_directory):
    settings, artifacts = pool
    count_scored(settings, artifacts)
    model = load_model(model_directory, torch.float32, torch.device("cpu"))
    traces, ranks = build_tokenized_traces(read_table(artifacts.spans)), []
    for trace, row in zip(traces, read_table(artifacts.signals).to_pylist(), strict=True):
        output = model(torch.tensor(trace.tokens[None]).long(), output_hidden_states=True)
        probabilities = output.logits[0, trace.n_prompt - 1 : -2].softmax(dim=1)
        one_hot = torch.eye(probabilities.shape[1])[trace.targets[:-1].tolist()]
        rank = 1 + one_hot.gather(1, probabilities.argsort(descending=True)).argmax(dim=1)
        brier = (probabilities - one_hot).square().sum(dim=1)
        lengths = (trace.segment_ends - trace.segment_starts).tolist()
        assert row["rank_sum"] == pytest.approx(
            [int(r.sum()) for r in rank.clamp(max=100).split(lengths)], abs=1
        )
        assert row["brier_sum"] == pytest.approx([float(b.sum()) for b in brier.split(lengths)], abs=1e-4)
        entropy = torch.special.entr(probabilities).sum(dim=1)
        assert row["high_entropy_sum"] == pytest.approx(float(entropy.max()), abs=1e-4)
        prompt_states = output.hidden_states[-1][0, : trace.n_prompt]
        assert row["embedding"] == pytest.approx(prompt_states.mean(dim=0).tolist(), abs=1e-5)
        ranks += rank.tolist()
    assert min(ranks) < 100 < max(ranks)


def test_a_prompt_alone_gets_the_embedding_of_its_traces(pool, model_directory):
    settings, artifacts = pool
    count_scored(settings, artifacts)
    prompts = list(map(Prompt.from_json, read_table(artifacts.traces)["prompt"].to_pylist()))
    actual = embed_prompts(prompts, model_directory, artifacts.images)
    expected = np.stack(read_table(artifacts.signals)["embedding"].to_numpy())
    # `embed_prompts` runs in bfloat16 on hardware that supports it.
    assert (np.linalg.norm(actual - expected, axis=1) < 0.05 * np.linalg.norm(expected, axis=1)).all()
    assert np.linalg.norm(expected[0] - expected[1]) > 0.1 * np.linalg.norm(expected[0])
    with pytest.raises(StepsiftError, match=r"Prompt 2 has .* tokens; the model takes 1 to 2,047"):
        embed_prompts([prompts[0], Prompt.from_question("z" * 3000)], model_directory, artifacts.images)


def test_a_lost_or_corrupt_shard_is_scored_again_to_the_same_bytes(pool):
    settings, artifacts = pool
    assert count_scored(settings, artifacts, dtype="bfloat16") == 12
    expected_bytes = read_signal_bytes(artifacts)
    lost, corrupt, *intact = sorted(artifacts.cache.glob("signals/*/shards/*"))
    assert intact
    expected_count = len(read_table(lost)) + len(read_table(corrupt))
    lost.unlink()
    content = bytearray(corrupt.read_bytes())
    content[60] ^= 0xFF
    corrupt.write_bytes(content)
    shutil.rmtree(artifacts.signals)

    assert count_scored(settings, artifacts, dtype="bfloat16") == expected_count
    assert read_signal_bytes(artifacts) == expected_bytes
    assert recheck_signals(settings, artifacts, Path(settings.model.name), 12) == []


def test_the_last_output_populates_an_empty_cache_and_another_precision_does_not_use_it(pool, caplog):
    settings, artifacts = pool
    count_scored(settings, artifacts)
    expected_bytes = read_signal_bytes(artifacts)
    shutil.rmtree(artifacts.cache)
    assert count_scored(settings, artifacts, attention="reference") == 0
    assert read_signal_bytes(artifacts) == expected_bytes
    assert "Rechecking" not in caplog.text
    assert count_scored(settings, artifacts, dtype="bfloat16") == 12


def test_release_signals_are_rechecked_once_and_reused_with_null_new_columns(release_pool, caplog):
    settings, artifacts = release_pool
    stored = read_table(artifacts.signals)
    for _ in range(2):
        assert count_scored(settings, artifacts) == 0
    assert caplog.text.count("Rechecking 16 of 60 traces scored with unrecorded library versions") == 1
    signals = pq.read_table(artifacts.signals)
    assert signals.schema == SIGNALS
    assert signals["logp_sum"] == stored["logp_sum"]
    assert [signals[name].null_count for name in EXTENDED_COLUMNS] == [60] * 4
    assert recheck_signals(settings, artifacts, Path(settings.model.name), 8) == []


@pytest.mark.parametrize(
    ("changes", "score_name", "is_refreshed_first"),
    [({"select.method": "rsr"}, "rsr", False), ({"study.arms": ["selected", "lark_top1"]}, "lark", True)],
)
def test_release_signals_are_recomputed_if_the_method_needs_the_new_columns(
    changes, score_name, is_refreshed_first, release_pool, caplog
):
    settings, artifacts = release_pool
    if is_refreshed_first:
        count_scored(settings, artifacts)
    fingerprint = get_score_fingerprint(settings)
    settings = override_settings(settings, changes)
    assert get_score_fingerprint(settings) != fingerprint
    assert count_scored(settings, artifacts) == 60
    assert "needed for the 60 traces that stepsift 0.1.0 scored" in caplog.text
    assert f"the selection settings need {score_name}." in caplog.text
    assert [read_table(artifacts.signals)[name].null_count for name in EXTENDED_COLUMNS] == [0] * 4
    assert count_scored(settings, artifacts) == 0


@pytest.mark.parametrize(("error", "expected_count"), [(1e-5, 0), (0.5, 12)])
def test_a_library_upgrade_rescores_only_if_a_sample_differs(
    error, expected_count, pool, monkeypatch, caplog
):
    settings, artifacts = pool
    count_scored(settings, artifacts)
    expected = read_table(artifacts.signals)["logp_sum"].combine_chunks().flatten().to_numpy()
    for part in [*list_parts(artifacts.signals), *artifacts.cache.glob("signals/*/shards/*")]:
        alter_signals(part, "logp_sum", lambda sums: [value + error for value in sums])

    monkeypatch.setattr(local, "get_library_versions", lambda: "torch 99, transformers 99")
    assert count_scored(settings, artifacts) == expected_count
    assert ("The installed versions give other results: logp_sum" in caplog.text) == bool(expected_count)
    actual = read_table(artifacts.signals)["logp_sum"].combine_chunks().flatten().to_numpy()
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert read_json(artifacts.scoring)["libraries"] == "torch 99, transformers 99"
    assert count_scored(settings, artifacts) == 0
    assert caplog.text.count(f"scored with {signals_module.get_library_versions()}") == 1 + bool(
        expected_count
    )


def test_engine_none_writes_null_signals_and_keeps_computed_ones_for_later(pool):
    settings, artifacts = pool
    assert count_scored(settings, artifacts, engine="none") == 0
    assert count_scored(settings, artifacts) == 12
    expected_bytes = read_signal_bytes(artifacts)
    shutil.rmtree(artifacts.cache)

    assert count_scored(settings, artifacts, engine="none") == 0
    assert read_json(artifacts.scoring)["traces_skipped"] == 12
    signals = read_table(artifacts.signals)
    assert signals["key"] == read_table(artifacts.spans)["key"]
    assert {column.null_count for column in signals.drop_columns("key")} == {12}
    assert recheck_signals(settings, artifacts, Path("absent"), 12) == []

    assert count_scored(settings, artifacts) == 0
    assert read_signal_bytes(artifacts) == expected_bytes


def test_engine_none_needs_no_model_and_does_not_import_torch(pool):
    script = """
import sys
from pathlib import Path
from stepsift.artifacts import Artifacts
from stepsift.settings import Settings
from stepsift.tasks.score import run_score

settings = Settings(score={"engine": "none"}, model={"name": "/absent/model"})
run_score(settings, Artifacts.from_score_directory(Path(sys.argv[1])))
assert not {"torch", "transformers"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script, pool[1].root], check=True)
    assert len(read_table(pool[1].signals)) == 12


def test_a_signal_that_is_not_finite_stops_the_stage(pool, model_directory, tmp_path):
    settings, artifacts = pool
    corrupt_model = shutil.copytree(model_directory, tmp_path / "corrupt")
    weights = load_file(corrupt_model / "model.safetensors")
    weights["model.norm.weight"][0] = float("nan")
    save_file(weights, corrupt_model / "model.safetensors", {"format": "pt"})
    with pytest.raises(StepsiftError, match="not finite"):
        score.run_score(override_settings(settings, {"score.dtype": "bfloat16"}), artifacts, corrupt_model)
    assert not artifacts.signals.exists()


def test_candidates_from_different_files_share_a_shard(validated_pool, tmp_path):
    shards = Shards.from_spans(map(read_table, list_parts(validated_pool[1].spans)), tmp_path / "spill", 150)
    questions = [set(shard["question_id"].to_pylist()) for shard in shards]
    assert len(questions) > 1
    assert sum(map(len, questions)) == 4


@pytest.mark.parametrize(
    ("prompt_length", "images", "response_length", "expected_sizes"),
    [(40, ["a.png"], 20, [4, 4]), (500, [], 20, [4, 4]), (10, [], 150, [2, 2, 2, 2])],
)
def test_a_question_is_split_only_where_its_responses_outweigh_its_prompt(
    prompt_length, images, response_length, expected_sizes, tmp_path
):
    trace = {"tokens": [1] * (prompt_length + response_length), "n_prompt": prompt_length, "images": images}
    rows = [trace | {"question_id": question, "key": question + key} for question in "ab" for key in "1234"]
    shards = Shards.from_spans([pa.Table.from_pylist(rows, SPANS)], tmp_path / "spill", 100)
    assert list(map(len, shards)) == expected_sizes


@pytest.mark.slow
@pytest.mark.extended
def test_one_process_per_device_gives_the_same_signals(validated_pool, model_directory, tmp_path):
    shards = Shards.from_spans(map(read_table, list_parts(validated_pool[1].spans)), tmp_path / "spill", 50)
    assert len(shards) > 2
    job = ScoringJob(model_directory, "float32", tmp_path)
    device = "cuda:0" if torch.cuda.is_available() else "cpu"
    expected, actual = (
        pa.concat_tables(signals for _, signals in executor.score_shards(job, shards)).sort_by("key")
        for executor in (local.LocalExecutor([device]), local.LocalExecutor([device, device]))
    )
    assert actual["key"] == expected["key"]
    np.testing.assert_allclose(
        *(np.concatenate(table["logp_sum"].to_numpy()) for table in (actual, expected)), atol=1e-3
    )


@pytest.mark.parametrize(
    "column", ["logp_sum", "entropy_sum", "a_ans", "a_hist", "rank_sum", "brier_sum", "embedding"]
)
def test_recheck_finds_altered_bfloat16_signals_whose_errors_cancel(column, pool, model_directory):
    settings, artifacts = pool
    count_scored(settings, artifacts, dtype="bfloat16")
    size = {"a_ans": 0.2, "a_hist": 0.2, "rank_sum": 100, "embedding": 0.2}.get(column, 2)

    def add_cancelling_errors(values):
        defined = np.flatnonzero(~np.isnan(values))
        defined = defined[: len(defined) // 2 * 2]
        errors = np.zeros(len(values))
        errors[defined] = size * (-1) ** np.arange(len(defined))
        return values + errors

    alter_signals(list_parts(artifacts.signals)[0], column, add_cancelling_errors)
    messages = recheck_signals(settings, artifacts, model_directory, 12)
    assert messages
    assert all(message.startswith(f"signals.parquet: {column} of trace") for message in messages)


def test_recheck_finds_one_altered_value_and_audit_compares_every_step(pool, model_directory):
    settings, artifacts = pool
    count_scored(settings, artifacts)
    assert recheck_signals(settings, artifacts, model_directory, 12) == []

    table = audit_proxy(settings, artifacts, model_directory, sample_size=12, max_tokens=45).set_index(
        "score"
    )
    short = [
        trace for trace in build_tokenized_traces(read_table(artifacts.spans)) if len(trace.inputs) <= 45
    ]
    assert 0 < len(short) < 12
    assert table.loc["a_ans", "values"] == sum(len(trace.segment_ends) - 1 for trace in short)

    errors = iter([1, 0, 0, 0])
    alter_signals(
        list_parts(artifacts.signals)[0], "logp_sum", lambda sums: [sums[0] + next(errors), *sums[1:]]
    )
    (message,) = recheck_signals(settings, artifacts, model_directory, 12)
    assert "logp_sum" in message
