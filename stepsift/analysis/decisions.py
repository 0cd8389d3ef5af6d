"""Why the selection kept or dropped a trace: its eligibility, its rank within its question, and its topic."""

from dataclasses import dataclass

import pandas as pd

from stepsift.methods.eligibility import ELIGIBLE

SIFT_TERM_PREFIX = "sift_"


@dataclass(frozen=True)
class Rival:
    """The candidate that won the question or, for the winner itself, the runner-up."""

    id: str
    value: float
    deciding_term: str | None
    """The term of `sift` that favours the winner most. None if another score ranked them, or none does."""
    term_gap: float
    """The winner's lead in that term."""


@dataclass(frozen=True)
class Topic:
    cluster: int
    question_count: int
    selected_question_count: int


@dataclass(frozen=True)
class Decision:
    selected: bool
    why: str
    method: str
    rank: int
    pool_size: int
    value: float
    """NaN if the method gives the trace no value."""
    in_warmup: bool
    eligibility: str
    defect: str
    """What eligibility would be under the default method, which other methods do not act on."""
    candidate_rank: int | None
    candidate_count: int
    is_best_candidate: bool
    rival: Rival | None
    topic: Topic | None
    question_selected: bool
    """Whether any candidate of the trace's question is in the subset."""


def build_decision(pool: pd.DataFrame, trace: pd.Series, method: str) -> Decision:
    """Collect the decisions about `trace`, which is a row of `pool` from `load_ranked_pool`."""
    candidates = pool[pool["question_id"] == trace["question_id"]]
    is_best = pd.notna(trace["best_candidate"]) and trace["best_candidate"] == trace["id"]
    return Decision(
        selected=bool(trace["selected"]),
        why=trace["why"],
        method=method,
        rank=int(trace["rank"]),
        pool_size=len(pool),
        value=float(trace["value"]),
        in_warmup=bool(trace["in_warmup"]),
        eligibility=trace["eligibility"],
        defect=trace["defect"],
        candidate_rank=None if pd.isna(trace["candidate_rank"]) else int(trace["candidate_rank"]),
        candidate_count=len(candidates),
        is_best_candidate=is_best,
        rival=_find_rival(candidates, trace, is_best, method),
        topic=_describe_topic(pool, candidates["cluster"].dropna()),
        question_selected=bool(candidates["selected"].any()),
    )


def _find_rival(candidates: pd.DataFrame, trace: pd.Series, is_best: bool, method: str) -> Rival | None:
    others = candidates[(candidates["id"] != trace["id"]) & (candidates["eligibility"] == ELIGIBLE)]
    others = others.dropna(subset="value").sort_values("candidate_rank")
    if others.empty or pd.isna(trace["best_candidate"]):
        return None
    rival = others.iloc[0]
    winner, loser = (trace, rival) if is_best else (rival, trace)
    terms = [name for name in candidates if name.startswith(SIFT_TERM_PREFIX)]
    gaps = (winner[terms].astype(float) - loser[terms].astype(float)).dropna()
    if method != "sift" or trace["eligibility"] != ELIGIBLE or not gaps.sum() > 0:
        return Rival(rival["id"], float(rival["value"]), None, 0)
    return Rival(rival["id"], float(rival["value"]), gaps.idxmax(), float(gaps.max()))


def _describe_topic(pool: pd.DataFrame, clusters: pd.Series) -> Topic | None:
    if clusters.empty:
        return None
    members = pool.loc[pool["cluster"].eq(clusters.iloc[0]).fillna(False), ["question_id", "selected"]]
    questions = members["question_id"]
    return Topic(int(clusters.iloc[0]), questions.nunique(), questions[members["selected"]].nunique())
