"""A run's result in a few lines, worded once for the terminal, Markdown and the report.

Every function takes the contents of metrics.json. This module imports no numerical library, since an idle run
prints it too.
"""

from dataclasses import dataclass
from typing import Any

from stepsift.artifacts import Artifacts
from stepsift.reports.formatting import (
    MISSING,
    align_columns,
    escape_markdown,
    format_interval,
    format_markdown_table,
    format_number,
    format_percent,
)
from stepsift.utils.console import create_console, escape_control_characters, format_count
from stepsift.utils.storage import read_json

DEFECT_LABELS = {"wrong": "wrong", "truncated": "truncated", "looping": "looping", "refusal": "refusing"}

_MAX_TRUNCATION_RATE = 0.2
_TITLES = {
    "better": "{subject} beats a random one",
    "worse": "{subject} does worse than a random one",
    "inconclusive": "{subject} cannot be told apart from a random one",
}
_OTHER_CONTROLS = {
    "against_random_tokens": "a random subset of equal tokens",
    "against_random_candidate": "one random candidate a question",
}


@dataclass(frozen=True)
class Verdict:
    word: str
    """better, worse, inconclusive, or `not compared`."""
    title: str
    sentences: list[str]


def build_verdict(metrics: dict[str, Any]) -> Verdict:
    """Describe how the headline arm compares with a random subset."""
    pool, arms, name = metrics["pool"], metrics["arms"], metrics["headline"]
    if name is None:
        verb = "keeps" if metrics["selection"]["saved"] else "would keep"
        count = f"{pool['selected']:,} of {format_count(pool['valid'], 'valid trace')}"
        return Verdict(
            "not compared",
            f"{metrics['selection']['method']} {verb} {count}",
            ["No model has been trained on this subset, so it has not been compared with a random one."],
        )
    arm = arms[name]
    subject = f"The {name} subset"
    sentences = [
        f"Trained on {arm['traces']:,} of {format_count(pool['valid'], 'trace')}, "
        f"the model answers {format_percent(arm['accuracy'])} of the questions correctly."
    ]
    if arm["share_of_full"] is not None and name != "full":
        sentences.append(f"That is {format_percent(arm['share_of_full'], 0)} of the full pool's result.")
    if "base" in arms:
        sentences.append(f"The base model answers {format_percent(arms['base']['accuracy'])}.")
    comparison = arm["against_random"]
    if comparison is None:
        sentences.append("Add random to study.arms for a comparison.")
        return Verdict("not compared", f"{subject} reaches {format_percent(arm['accuracy'])}", sentences)

    control = arms[comparison["control"]]
    control_size = format_count(control["traces"], "trace")
    control_result = f"A random subset of {control_size} gives {format_percent(control['accuracy'])}"
    if min(len(arm["seeds"]), len(control["seeds"])) == 1:
        sentences += [
            f"{control_result}, a difference of {100 * comparison['difference']:+.1f} points.",
            "With one seed, that cannot be separated from seed variance. List three or more in study.seeds.",
        ]
        return Verdict("inconclusive", "One seed gives no verdict", sentences)
    sentences.append(
        f"{control_result}: the difference in points, with its 95% interval over questions and "
        f"{len(arm['seeds'])} seeds, is {format_interval(comparison)}."
    )
    sentences += [
        f"Against {description}, it is {format_interval(arm[key])}."
        for key, description in _OTHER_CONTROLS.items()
        if arm.get(key) and arm[key]["control"] != comparison["control"]
    ]
    return Verdict(comparison["verdict"], _TITLES[comparison["verdict"]].format(subject=subject), sentences)


def list_cautions(metrics: dict[str, Any]) -> list[str]:
    """List what a reader should know before trusting the accuracies."""
    arms = metrics["arms"]
    if metrics["headline"] is None:
        return []
    cautions = []
    if not metrics["selection"]["saved"]:
        cautions.append(
            "The selection has changed since these models were trained. `stepsift run` updates them."
        )
    trained = {name: arm for name, arm in arms.items() if name != "base"}
    if truncated := [name for name, arm in trained.items() if arm["cut_off_rate"] > _MAX_TRUNCATION_RATE]:
        cautions.append(
            f"Over {_MAX_TRUNCATION_RATE:.0%} of the answers of {', '.join(truncated)} were truncated "
            "and count as wrong. Unless they loop, raise evaluate.max_new_tokens."
        )
    for name, arm in arms.items():
        if (
            (comparison := arm["against_random"])
            and name != "full"
            and not comparison.get("equal_traces", True)
        ):
            cautions.append(
                f"{name} is compared with {comparison['control']}, which has another number of traces."
            )
    for name, benchmark in arms[metrics["headline"]]["benchmarks"].items():
        for key, problem in (
            ("bad_references", "with no usable gold answer"),
            ("too_long", "too long to ask"),
        ):
            if benchmark[key]:
                cautions.append(
                    f"{name} has {format_count(benchmark[key], 'question')} {problem}, never correct."
                )
        if unknown_rate := benchmark.get("unknown_rate"):
            cautions.append(
                f"{format_percent(unknown_rate)} of the answers on {name} could not be graded, and count as wrong."
            )
    timeout_count = sum(
        benchmark["timeouts"] * len(arm["seeds"])
        for arm in arms.values()
        for benchmark in arm["benchmarks"].values()
    )
    if timeout_count:
        cautions.append(
            f"Grading timed out on {format_count(round(timeout_count), 'answer')}, counted as wrong."
        )
    if metrics["not_evaluated"]:
        cautions.append(
            f"No current evaluation of {', '.join(metrics['not_evaluated'])}. `stepsift run` adds it."
        )
    return cautions


def build_results_table(metrics: dict[str, Any]) -> list[list[str]]:
    """Return a header and a row for each arm, without empty columns. The table is empty before any evaluation."""
    rows = []
    for name, arm in metrics["arms"].items():
        k = next(iter(arm["benchmarks"].values()))["k"]
        comparison = arm["against_random"]
        rows.append(
            {
                "Arm": name,
                "Traces": f"{arm['traces']:,}",
                "Tokens": f"{arm['tokens']:,}",
                "Accuracy": format_percent(arm["accuracy"]),
                "Of full": format_percent(arm["share_of_full"], 0),
                "Mean@k": format_percent(arm["mean_at_k"]) + (f" (k={k})" if k else ""),
                "Pass@k": format_percent(arm["pass_at_k"]),
                "Truncated": format_percent(arm["cut_off_rate"], 0),
                "Ref. loss": format_number(arm["reference_loss"]),
                "Points over random": format_interval(comparison) if comparison else MISSING,
                "Verdict": comparison["verdict"] if comparison else MISSING,
            }
        )
    if metrics["headline"] is None:
        return []
    header = [key for key in rows[0] if any(row[key] != MISSING for row in rows)]
    return [header, *([row[key] for key in header] for row in rows)]


def describe_drift(drift: dict[str, Any]) -> str:
    """Describe the pool's last change, from the `drift` of metrics.json."""
    sentence = (
        f"The last change of the pool added {format_count(drift['new_traces'], 'trace')} "
        f"and removed {drift['removed_traces']:,}."
    )
    if drift["drifted"]:
        return f"{sentence} The new traces differ from the old in {', '.join(drift['drifted'])}."
    return f"{sentence} No clear drift shows in the new traces." if drift["columns"] else sentence


def format_funnel(metrics: dict[str, Any]) -> str:
    """Return a few lines: the traces from read to selected, the subset's coverage and defects, and the drift."""
    pool = metrics["pool"]

    def format_reasons(counts: dict[str, int]) -> str:
        return f" ({', '.join(f'{count:,} {reason}' for reason, count in counts.items())})" if counts else ""

    steps = [
        f"{format_count(pool['read'], 'trace')} read",
        f"{pool['rejected']:,} rejected{format_reasons(pool['rejected_by_reason'])}",
        f"{pool['valid']:,} scored",
    ]
    if ineligible := pool.get("ineligible_by_reason"):
        steps.append(f"{sum(ineligible.values()):,} ineligible{format_reasons(ineligible)}")
    lines = [f"Pool: {', '.join(steps)}, {pool['selected']:,} selected by {metrics['selection']['method']}."]
    if quality := metrics.get("quality"):
        coverage = f"{pool['selected_questions']:,} of {format_count(pool['questions'], 'question')}"
        if topics := metrics["topics"]:
            coverage += f" and {topics['selected']:,} of {format_count(topics['count'], 'topic')}"
        defects = ", ".join(f"{quality['subset'][key]:,} {label}" for key, label in DEFECT_LABELS.items())
        lines.append(f"Subset: {coverage}. Detected in it: {defects}.")
    if metrics["drift"]:
        lines.append(describe_drift(metrics["drift"]))
    return "\n".join(lines)


def render_summary_markdown(artifacts: Artifacts) -> str:
    """Render the stored metrics.json as Markdown: the verdict, the arms, the funnel and the cautions."""
    metrics = read_json(artifacts.metrics)
    verdict, table = build_verdict(metrics), build_results_table(metrics)
    blocks = [
        f"**{escape_markdown(verdict.title)}.** {escape_markdown(' '.join(verdict.sentences))}",
        format_markdown_table(table) if table else "",
        *map(escape_markdown, format_funnel(metrics).splitlines()),
        "\n".join(f"- {escape_markdown(caution)}" for caution in list_cautions(metrics)),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def print_summary(artifacts: Artifacts) -> None:
    """Print the stored metrics.json as `print_metrics` does."""
    print_metrics(read_json(artifacts.metrics))


def print_metrics(metrics: dict[str, Any]) -> None:
    """Print the verdict, the arms, the funnel and the cautions."""
    verdict, console = build_verdict(metrics), create_console()
    console.print(f"{verdict.title}.", style="bold")
    console.print(" ".join(verdict.sentences))
    if rows := build_results_table(metrics):
        header, *lines = align_columns(rows)
        if console.is_terminal and len(header) > console.width:
            header, *lines = align_columns(rows, omitted=("Tokens", "Points over random"))
        console.print(f"\n{header}", style="dim")
        console.print("\n".join(lines), end="\n\n")
    for line in (format_funnel(metrics), *list_cautions(metrics)):
        console.print(escape_control_characters(line))
