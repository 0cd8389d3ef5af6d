"""Single traces with their steps, scores and selection decisions, and the choice of examples for the report."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from stepsift.analysis.decisions import SIFT_TERM_PREFIX, Decision, build_decision
from stepsift.artifacts import Artifacts
from stepsift.methods.eligibility import ELIGIBLE
from stepsift.methods.grace import compute_step_scores
from stepsift.prompt import Prompt
from stepsift.settings import Settings
from stepsift.utils.storage import list_parts, read_table
from stepsift.utils.tables import find_rows, is_in

QUANTILE_BANDS = ("lowest 10%", "low", "middle", "high", "highest 10%")
_BAND_QUANTILES = [0.1, 0.3, 0.7, 0.9]
_MAX_QUANTILE_PARTS = 8
_SCORES = ("sift", "grace", "casl", "drop", "logp", "entropy", "local_lp", "rsr", "lark", "high_entropy")
_EXAMPLE_COUNT = 3


@dataclass(frozen=True)
class Step:
    label: str
    text: str
    score: float
    """NaN where the method gives none, as GRACE does for the answer."""
    band: int | None
    """Index into `QUANTILE_BANDS`: where the score lies among the pool's steps."""
    logp: float
    a_ans: float
    a_hist: float


@dataclass(frozen=True)
class Turn:
    role: str
    text: str
    images: list[Path]


@dataclass(frozen=True)
class TraceView:
    id: str
    origin: str
    decision: Decision
    answer: str | None
    gold: str | None
    turns: list[Turn]
    steps: list[Step]
    step_score_name: str
    scores: dict[str, float]
    sift_terms: dict[str, tuple[float, float]]
    """Each term of `sift` by its column's name: its value in this trace, and the pool's median."""


def find_example_ids(pool: pd.DataFrame) -> dict[str, list[str]]:
    """Return the ids of the first traces, of those on either side of the budget, and of the last ones."""
    ranked = pool.loc[pool["value"].notna(), ["id", "selected"]].reset_index(drop=True)
    kept, dropped = ranked["id"][ranked["selected"]], ranked["id"][~ranked["selected"]]
    next_dropped = dropped[dropped.index > kept.index.max()] if len(kept) else dropped
    first = ranked["id"].head(_EXAMPLE_COUNT).tolist()
    borderline = [id for id in (*kept.tail(2), *next_dropped.head(2)) if id not in first]
    last = [id for id in ranked["id"].tail(_EXAMPLE_COUNT)[::-1] if id not in (*first, *borderline)]
    return {"Ranked first": first, "At the end of the budget": borderline, "Ranked last": last}


def find_candidate_pairs(pool: pd.DataFrame) -> list[tuple[str, str]]:
    """Return ids of a kept and a dropped candidate of one question, for each of the commonest reasons to drop."""
    kept = pool.loc[pool["selected"], ["question_id", "id"]].drop_duplicates("question_id")
    is_sibling = ~pool["selected"] & is_in(pool["question_id"], kept["question_id"])
    dropped = pool.loc[is_sibling, ["question_id", "id", "eligibility"]]
    reasons = dropped["eligibility"].astype("str").value_counts().sort_index()
    # An outscored sibling always has a pair, because it alone shows what the score prefers.
    defects = reasons.drop(ELIGIBLE, errors="ignore").nlargest(_EXAMPLE_COUNT - 1).index
    pairs = []
    for reason in (*defects, ELIGIBLE):
        for trace in dropped[dropped["eligibility"] == reason].tail(1).itertuples():
            pairs.append((kept["id"][kept["question_id"] == trace.question_id].iloc[0], trace.id))
    return pairs


def load_trace_views(
    settings: Settings, artifacts: Artifacts, pool: pd.DataFrame, ids: list[str]
) -> dict[str, TraceView]:
    """Load the traces with these `ids`. `pool` is from `load_ranked_pool`."""
    method, alpha = settings.select.label, settings.grace.alpha
    score_name, band_edges = _choose_step_score(artifacts, method, alpha)
    segments = defaultdict(list)
    for segment in find_rows(artifacts.steps, ids):
        segments[segment["id"]].append(segment)
    rows = pool[pool["id"].isin(ids)].set_index("id", drop=False)
    term_medians = pool.filter(regex=f"^{SIFT_TERM_PREFIX}").astype(float).median()

    views = {}
    for trace in find_rows(
        artifacts.traces, ids, ["id", "source", "row", "prompt", "response", "teacher", "gold"]
    ):
        row = rows.loc[trace["id"]]
        steps = pd.DataFrame(segments[trace["id"]]).astype(dict.fromkeys(("logp", "a_ans", "a_hist"), float))
        steps["score"] = _get_step_scores(steps, score_name, alpha)
        views[trace["id"]] = TraceView(
            id=trace["id"],
            origin=format_origin(trace),
            decision=build_decision(pool, row, method),
            answer=row["answer"] if pd.notna(row["answer"]) else None,
            gold=trace["gold"],
            turns=parse_turns(trace["prompt"], artifacts),
            steps=[_build_step(step, trace["response"], band_edges) for step in steps.itertuples()],
            step_score_name=score_name,
            scores={name: float(row[name]) for name in _SCORES if pd.notna(row[name])},
            sift_terms={
                name: (float(row[name]), float(median))
                for name, median in term_medians.items()
                if pd.notna(row[name]) and (row[name] or median)
            },
        )
    return views


def format_origin(trace: dict[str, Any]) -> str:
    """Return a trace's file, row and teacher."""
    teacher = f", teacher {trace['teacher']}" if trace.get("teacher") else ""
    return f"{trace['source']}, row {trace['row']}{teacher}"


def parse_turns(prompt_json: str, artifacts: Artifacts) -> list[Turn]:
    """Return the text and the image paths of each message of a stored prompt."""
    turns = []
    for message in Prompt.from_json(prompt_json).messages:
        prompt = Prompt([message | {"role": "user"}])
        turns.append(
            Turn(message["role"], prompt.question, [artifacts.images / name for name in prompt.images])
        )
    return turns


def _choose_step_score(artifacts: Artifacts, method: str, alpha: float) -> tuple[str, np.ndarray]:
    """Return the method's name if it scores steps, or else `logp`, and that score's quantiles over the pool."""
    parts = list_parts(artifacts.steps)
    columns = ["logp", "a_ans", "a_hist", "sift"]
    stride = -(-len(parts) // _MAX_QUANTILE_PARTS)
    steps = pa.concat_tables(read_table(part, columns) for part in parts[::stride]).to_pandas().astype(float)
    name = method if method == "grace" or (method == "sift" and steps["sift"].notna().any()) else "logp"
    return name, _get_step_scores(steps, name, alpha).quantile(_BAND_QUANTILES).to_numpy()


def _get_step_scores(steps: pd.DataFrame, name: str, alpha: float) -> pd.Series:
    if name == "grace":
        return pd.Series(compute_step_scores(steps["a_ans"], steps["a_hist"], alpha), steps.index)
    return steps[name].astype(float)


def _build_step(step: Any, response: str, band_edges: np.ndarray) -> Step:
    # A score that equals an edge, as many do when scores repeat, takes the band closer to the middle.
    middle = len(band_edges) // 2
    band = middle + int((step.score > band_edges[middle:]).sum() - (step.score < band_edges[:middle]).sum())
    return Step(
        label="answer" if step.kind == "answer" else str(step.step + 1),
        text=response[step.char_start : step.char_end].strip("\r\n").rstrip(),
        score=step.score,
        band=None if np.isnan(step.score) else band,
        logp=step.logp,
        a_ans=step.a_ans,
        a_hist=step.a_hist,
    )
