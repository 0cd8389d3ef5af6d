"""The arms of a study: which traces each one trains on."""

import pandas as pd

from stepsift.methods.selection import rank_traces
from stepsift.settings import Settings
from stepsift.settings.selection import SelectSettings, resolve_arm

_RANDOMIZED_METHODS = ("random", "random_candidate", "vote")


def select_arms(settings: Settings, table: pd.DataFrame) -> dict[tuple[str, int], pd.Series]:
    """Return the sorted ids of each arm and seed. Only the randomized methods differ between seeds."""
    subsets: dict[tuple[str, int], pd.Series] = {}

    def select_ids(select: SelectSettings, study_seed: int = 0) -> pd.Series:
        seed = settings.seed + study_seed * (select.method in _RANDOMIZED_METHODS)
        if (key := (select.model_dump_json(), seed)) not in subsets:
            ranking = rank_traces(table, select, seed)
            subsets[key] = ranking["id"][ranking["selected"]].sort_values()
        return subsets[key]

    arms: dict[tuple[str, int], pd.Series] = {}
    for name in settings.study.arms:
        arm = resolve_arm(name, settings.select, settings.study.variants)
        select = arm.select
        if arm.matched_select:
            matched_ids = select_ids(arm.matched_select)
            size: dict[str, object] = {"ratio": None, "token_budget": None, "count": max(len(matched_ids), 1)}
            if arm.matches_tokens:
                token_count = int(table["n_tokens"][table["id"].isin(matched_ids)].sum())
                # A cap on questions or labels could stop random traces short of that many tokens.
                size |= {
                    "count": None,
                    "token_budget": token_count,
                    "per_question": None,
                    "quota": None,
                    "quotas": {},
                }
            select = select.model_copy(update=size)
        arms |= {(name, seed): select_ids(select, seed) for seed in settings.study.seeds}
    return arms
