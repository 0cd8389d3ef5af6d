"""The wording of a trace's decisions, and its abbreviation, shared by the terminal and HTML."""

import dataclasses
import math
from pathlib import Path

from PIL.Image import Image

from stepsift.analysis.decisions import Decision
from stepsift.analysis.traces import Step, TraceView
from stepsift.methods.eligibility import ELIGIBLE
from stepsift.tokenization.vision import open_image
from stepsift.utils.console import format_count

_SHORT_ID_LENGTH = 12
_INELIGIBILITY = {
    "truncated": "it is truncated",
    "looping": "it loops",
    "refusal": "it refuses to answer",
    "wrong_by_gold": "its answer differs from the gold",
    "wrong_by_vote": "a clear majority of its question's candidates gives another answer",
    "filtered": "select.where excludes it",
}


def format_status(decision: Decision, saved: bool) -> str:
    """Return Kept or Dropped, or what the trace would be if the selection is not `saved`."""
    status = "kept" if decision.selected else "dropped"
    return status.capitalize() if saved else f"Would be {status}"


def describe_decisions(view: TraceView) -> dict[str, str]:
    """Return a sentence for each of the selection's decisions about the trace, by the decision's name."""
    decision = view.decision
    rank = f"{decision.rank:,} of {decision.pool_size:,} by {decision.method}"
    if not math.isnan(decision.value):
        rank += f", at {decision.value:,.5g}"
    return {
        "Eligibility": _describe_eligibility(view),
        "Candidate": _describe_candidate(decision),
        "Coverage": _describe_coverage(decision),
        "Rank": f"{rank}."
        + " It was in the warm-up sample, which ranking corrects for." * decision.in_warmup,
    }


def abbreviate_text(text: str, max_length: int | None) -> str:
    """Replace the middle of a text of over `max_length` characters with the number of characters omitted."""
    if max_length is None or len(text) <= max_length:
        return text
    half = max_length // 2
    return f"{text[:half]} [… {format_count(len(text) - 2 * half, 'character')} …] {text[-half:]}"


def abbreviate_steps(steps: list[Step], max_steps: int | None, max_length: int | None) -> list[Step | str]:
    """Keep the first, the last and the lowest-scored of over `max_steps` steps. A note replaces each gap."""
    shown = set(range(len(steps)))
    if max_steps is not None and len(steps) > max_steps:
        third = max_steps // 3
        scored = [index for index in range(third, len(steps) - third) if steps[index].band is not None]
        lowest = sorted(scored, key=lambda index: steps[index].score)[:third]
        shown = {*range(third), *lowest, *range(len(steps) - third, len(steps))}
    items: list[Step | str] = []
    next_index = 0
    for index in sorted(shown):
        if index > next_index:
            items.append(f"[… {format_count(index - next_index, 'step')} …]")
        items.append(dataclasses.replace(steps[index], text=abbreviate_text(steps[index].text, max_length)))
        next_index = index + 1
    return items


def load_thumbnail(path: Path, size: int) -> Image:
    """Load an image, scaled down to at most `size` pixels on each side."""
    image = open_image(path)
    image.thumbnail((size, size))
    return image


def _describe_eligibility(view: TraceView) -> str:
    decision = view.decision
    defect = decision.defect if decision.eligibility == ELIGIBLE else decision.eligibility
    if defect == ELIGIBLE:
        return "Eligible."
    reason = _INELIGIBILITY.get(defect, defect)
    if defect == "wrong_by_gold" and view.answer is not None:
        reason += f" ({abbreviate_text(view.answer, 60)} against {abbreviate_text(view.gold or '', 60)})"
    if decision.eligibility == ELIGIBLE:
        return f"This selection accepts it, although {reason}."
    return f"Not eligible: {reason}."


def _describe_candidate(decision: Decision) -> str:
    rival, candidates = decision.rival, format_count(decision.candidate_count, "candidate")
    if decision.candidate_count == 1:
        return "The only candidate of its question."
    if rival is None:
        if decision.is_best_candidate:
            return f"The only one of its question's {candidates} that can be selected."
        return f"None of its question's {candidates} can be selected."
    rival_id = rival.id[:_SHORT_ID_LENGTH]
    if decision.eligibility != ELIGIBLE or math.isnan(decision.value):
        return f"{rival_id} is the best of its question's {candidates}."
    if decision.is_best_candidate:
        sentence = f"The best of its question's {candidates}, ahead of {rival_id}"
    else:
        sentence = f"Number {decision.candidate_rank} of its question's {candidates}. {rival_id} won"
    if decision.value == rival.value:
        return f"{sentence} on a tie, which ids break."
    values = (decision.value, rival.value) if decision.is_best_candidate else (rival.value, decision.value)
    sentence += f" with {values[0]:,.4g} against {values[1]:,.4g}."
    if rival.deciding_term:
        sentence += f" The deciding term is {rival.deciding_term}, by {rival.term_gap:.3g}."
    return sentence


def _describe_coverage(decision: Decision) -> str:
    sentence = f"Its question is {'' if decision.question_selected else 'not '}in the subset"
    if (topic := decision.topic) is None:
        return f"{sentence}."
    return (
        f"{sentence}, which has {topic.selected_question_count:,} of the "
        f"{format_count(topic.question_count, 'question')} of topic {topic.cluster}."
    )
