"""How well each method ranks traces: right over wrong, clean over flawed, and without bias.

    python -m benchmarks.ranking DATA WORK

DATA holds gsm8k/model_solutions.jsonl, gsm8k/train.jsonl, longcot/gsm8k.jsonl and
steplabels/processbench.jsonl. WORK keeps the scorer and the signals, so a second run takes seconds.
`sift` was chosen on the even-numbered questions of each pool and on the first 450 of the model solutions.
Pairs and step scores are reported on the other questions; correlations and subsets are those of whole pools.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path
from random import Random

import numpy as np
import pandas as pd

from benchmarks.flaws import INCOHERENT, LOOPS, TRUNCATIONS, Flaw, build_foreign_step_flaw
from benchmarks.support import Row, join_labels, print_table, read_rows, score_pool, write_pool
from stepsift.artifacts import Artifacts
from stepsift.methods.grace import compute_step_scores
from stepsift.methods.selection import rank_traces
from stepsift.modeling.loading import resolve_model
from stepsift.settings import Settings
from stepsift.settings.selection import SelectSettings

METHODS = ["sift", "logp", "casl", "grace"]
TEACHERS = ["6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification"]


def build_solution_pool(data: Path, questions: int) -> list[Row]:
    rows = read_rows(data / "gsm8k/model_solutions.jsonl")[:questions]
    return [
        {"question": row["question"], "response": row[by]["solution"]}
        | {"group": group, "by": by, "good": row[by]["is_correct"]}
        for group, row in enumerate(rows)
        for by in TEACHERS
    ]


def add_flawed_copies(clean: list[tuple[str, str]], separator: str, flaws: dict[str, Flaw]) -> list[Row]:
    rows = []
    for group, (question, response) in enumerate(clean):
        steps = response.split(separator)
        copies = {
            flaw_name: separator.join(flaw(steps, Random(f"{group} {flaw_name}")))
            for flaw_name, flaw in flaws.items()
        }
        copies = {"clean": response} | {
            flaw_name: copy for flaw_name, copy in copies.items() if copy != response
        }
        rows += [
            {
                "question": question,
                "response": copy,
                "group": group,
                "flaw": flaw_name,
                "good": flaw_name == "clean",
            }
            for flaw_name, copy in copies.items()
        ]
    return rows


def build_reference_pool(data: Path, count: int, flaws: dict[str, Flaw]) -> list[Row]:
    """Return human solutions to questions that the warm-up has not in_warmup, in the format that it has."""
    rows = read_rows(data / "gsm8k/train.jsonl")
    pairs = [(row["question"], row["answer"].replace("\n####", "\nA:")) for row in rows]
    pairs = [pair for pair in pairs if pair[1].count("\n") >= 2]
    if flaws.keys() & INCOHERENT.keys():
        flaws = {
            "foreign step": build_foreign_step_flaw([text.split("\n") for _, text in pairs[-500:]]),
            **flaws,
        }
    return add_flawed_copies(pairs[:count], "\n", flaws)


def build_long_pool(data: Path, count: int, flawed: int) -> list[Row]:
    """Return one trace per question, of up to 5,000 characters, from the teachers in turn."""
    by_question: dict[str, list[str]] = {}
    for row in read_rows(data / "longcot/gsm8k.jsonl"):
        if len(row["response"]) <= 5000 and row["response"].count("\n\n") >= 5:
            by_question.setdefault(row["question"], []).append(row["response"])
    clean = [
        (question, texts[k // 2 % len(texts)]) for k, (question, texts) in enumerate(by_question.items())
    ]
    rows = add_flawed_copies(clean[:count], "\n\n", LOOPS | TRUNCATIONS)
    return [row for row in rows if row["good"] or row["group"] < flawed]


def build_labelled_pool(data: Path, count: int) -> list[Row]:
    rows = [row for row in read_rows(data / "steplabels/processbench.jsonl") if len(row["steps"]) > 2]
    rows = [row for row in rows if row["label"] >= 0 and len("".join(row["steps"])) <= 2000]
    return [
        {"question": row["problem"], "steps": row["steps"], "group": group, "label": row["label"]}
        for group, row in enumerate(Random(0).sample(rows, count))
    ]


@dataclass(frozen=True)
class RankingBenchmark:
    work_directory: Path
    model: str
    is_tuning: bool

    def score_rows(self, name: str, rows: list[Row], scorer_directory: Path | None) -> pd.DataFrame:
        """Return a pool's scores with its labels, which the stages never see. No scorer means a warm-up."""
        settings, artifacts = write_pool(rows, self.work_directory / name, {"model.name": self.model})
        score_pool(settings, artifacts, scorer_directory)
        return join_labels(pd.read_parquet(artifacts.scores), artifacts, rows)

    def get_reported_rows(self, scores: pd.DataFrame, tuning_group_count: int = 0) -> pd.DataFrame:
        is_tuning = (scores["group"] % 2 == 0) | (scores["group"] < tuning_group_count)
        return scores[is_tuning == self.is_tuning]


def remove_sibling_terms(scores: pd.DataFrame) -> pd.DataFrame:
    """Return the scores with `sift` as it would be if each trace were the only candidate of its question."""
    return scores.assign(sift=scores["sift"] - scores["sift_agreement"] - scores["sift_consensus"])


def compute_pair_accuracy(scores: pd.DataFrame) -> Row:
    """Return the fraction of a question's pairs in which the good trace ranks higher, averaged over questions."""
    pairs = scores[scores["good"]].merge(scores[~scores["good"]], on="group", suffixes=("", "_bad"))
    margins = {m: pairs[m].fillna(-np.inf) - pairs[f"{m}_bad"].fillna(-np.inf) for m in METHODS}
    wins = ((np.sign(pd.DataFrame(margins)).fillna(0) + 1) / 2).groupby(pairs["group"]).mean()
    return {"questions": len(wins), **wins.mean()}


def compare_by_flaw(scores: pd.DataFrame) -> dict[str, Row]:
    flaw_names = scores.sort_values("row")["flaw"].unique()[1:]
    return {
        flaw_name: compute_pair_accuracy(scores[scores["flaw"].isin(["clean", flaw_name])])
        for flaw_name in flaw_names
    }


def measure_step_length_bias(scores: pd.DataFrame) -> Row:
    return {"traces": len(scores), **scores[METHODS].corrwith(scores["step_length"], method="spearman")}


def measure_warmup_bias(scores: pd.DataFrame, method: str) -> Row:
    in_warmup = scores["in_warmup"]
    sibling = in_warmup.groupby(scores["question_id"]).transform("any") & ~in_warmup
    others = scores[method][~in_warmup & ~sibling]
    selected = (
        rank_traces(scores, SelectSettings(method=method), 0).set_index("id")["selected"][scores["id"]].values
    )
    return {
        "bias (sd)": (scores[method][in_warmup].mean() - others.mean()) / others.std(),
        "bias of siblings (sd)": (scores[method][sibling].mean() - others.mean()) / others.std(),
        "warm-up kept, by raw score": (scores[method].rank(pct=True) > 0.8)[in_warmup].mean(),
        "warm-up kept": selected[in_warmup].mean(),
        "siblings kept": selected[sibling].mean(),
        "others kept": selected[~in_warmup & ~sibling].mean(),
    }


def describe_subset(scores: pd.DataFrame, method: str) -> Row:
    ranking = rank_traces(scores, SelectSettings(method=method), 0)
    kept = scores["id"].isin(ranking["id"][ranking["selected"]])
    solved = scores["good"].groupby(scores["group"]).transform("mean")[kept]
    return {
        "right": scores["good"][kept].mean(),
        "questions covered": scores["group"][kept].nunique() / scores["group"].nunique(),
        "from questions all solve": (solved == 1).mean(),
        "from questions half or fewer solve": (solved <= 0.5).mean(),
    }


def evaluate_step_scores(scores: pd.DataFrame, steps: pd.DataFrame) -> dict[str, Row]:
    steps = steps.merge(scores[["id", "label"]], on="id")
    # GRACE gives the answer no score, so all are compared on the steps before it.
    steps = steps[steps["kind"] == "step"]
    steps = steps[steps["label"] <= steps.groupby("id")["step"].transform("max")]
    steps["grace"] = compute_step_scores(steps["a_ans"], steps["a_hist"], Settings().grace.alpha)
    steps["chance"] = 0.0
    results = {}
    for method in ("sift", "logp", "grace", "chance"):
        value, trace = steps[method], steps["id"]
        is_wrong, is_before = steps["step"] == steps["label"], steps["step"] < steps["label"]
        lowest = value == value.groupby(trace).transform("min")
        wrong_value = value.where(is_wrong).groupby(trace).transform("max")
        wins = (value > wrong_value) + (value == wrong_value) / 2
        results[method] = {
            "traces": trace.nunique(),
            "lowest step is the first wrong one": (lowest / lowest.groupby(trace).transform("sum"))[
                is_wrong
            ].mean(),
            "wrong step below an earlier, right one": wins[is_before].groupby(trace).mean().mean(),
        }
    return results


def report_solutions(benchmark: RankingBenchmark, pool: pd.DataFrame) -> None:
    variants = {
        "four candidates": pool,
        "text only": pool.assign(sift=pool["sift"] - pool["sift_fluency"]),
        "one candidate a question": remove_sibling_terms(pool),
    }
    print_table(
        "Right over wrong",
        {name: compute_pair_accuracy(benchmark.get_reported_rows(s, 450)) for name, s in variants.items()},
    )
    print_table(
        f"Warm-up on {pool['in_warmup'].sum()} traces",
        {method: measure_warmup_bias(pool, method) for method in METHODS},
    )
    print_table("Best 20%", {method: describe_subset(pool, method) for method in [*METHODS, "random"]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--model", default=Settings().model.name)
    parser.add_argument("--questions", type=int, default=900, help="of the model solutions")
    parser.add_argument("--references", type=int, default=120, help="short traces that get flawed copies")
    parser.add_argument("--long", type=int, default=180, help="long traces")
    parser.add_argument("--long-flawed", type=int, default=60, help="long traces that get flawed copies")
    parser.add_argument("--labelled", type=int, default=160, help="ProcessBench rows")
    parser.add_argument(
        "--tuning", action="store_true", help="report on the questions that sift was chosen on"
    )
    args = parser.parse_args()
    benchmark, base = RankingBenchmark(args.work, args.model, args.tuning), resolve_model(args.model)

    pool = benchmark.score_rows("solutions", build_solution_pool(args.data, args.questions), None)
    report_solutions(benchmark, pool)
    warm = Artifacts.from_score_directory(args.work / "solutions").scorer
    short = benchmark.score_rows(
        "short", build_reference_pool(args.data, args.references, INCOHERENT | LOOPS | TRUNCATIONS), warm
    )
    print_table("Clean over flawed: short, warm-up", compare_by_flaw(benchmark.get_reported_rows(short)))
    cold = benchmark.score_rows(
        "cold", build_reference_pool(args.data, args.references // 2, LOOPS | TRUNCATIONS), base
    )
    long = benchmark.score_rows("long", build_long_pool(args.data, args.long, args.long_flawed), base)
    for name, scores in (("short, warm-up", short), ("short, no warm-up", cold), ("long, no warm-up", long)):
        alone = remove_sibling_terms(scores)
        print_table(
            f"Clean over flawed: {name}, one candidate a question",
            compare_by_flaw(benchmark.get_reported_rows(alone)),
        )
    pools = {"model solutions": pool, "long traces": remove_sibling_terms(long[long["good"]])}
    print_table(
        "Spearman with step length",
        {name: measure_step_length_bias(scores) for name, scores in pools.items()},
    )
    labelled = benchmark.score_rows("processbench", build_labelled_pool(args.data, args.labelled), base)
    steps = pd.read_parquet(Artifacts.from_score_directory(args.work / "processbench").steps)
    print_table(
        "ProcessBench step scores", evaluate_step_scores(benchmark.get_reported_rows(labelled), steps)
    )


if __name__ == "__main__":
    main()
