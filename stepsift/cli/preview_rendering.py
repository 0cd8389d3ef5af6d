"""Rendering the preview of a pool in the terminal."""

from collections import Counter
from collections.abc import Iterator
from itertools import cycle, pairwise
from statistics import median

from stepsift.api.preview import Preview, PreviewTrace
from stepsift.data.layouts.columns import format_column
from stepsift.data.layouts.layout import Layout
from stepsift.data.messages import get_message_text
from stepsift.data.values import Column
from stepsift.utils.console import create_console, escape_control_characters

_STEP_COLORS = ("cyan", "magenta")
_MAX_STEPS_PER_END = 4
_MAX_TEXT_LENGTH = 240
_MAX_EXAMPLES_PER_REASON = 3
_OPTION_REFERENCES = {"index0": " (an index from 0)", "index1": " (an index from 1)"}


def print_preview(preview: Preview, trace_count: int, model_name: str) -> None:
    """Print each file's layout, `trace_count` evenly spaced traces with their steps, and the totals."""
    console = create_console()

    def print_line(text: str = "", style: str = "") -> None:
        console.print(escape_control_characters(text), style=style)

    for source, layouts in preview.layouts.items():
        print_line(source, "bold")
        for description in dict.fromkeys(map(_describe_layout, layouts)):
            print_line(f"  {description}")
    indices = {len(preview.valid) * number // trace_count for number in range(trace_count) if preview.valid}
    for index in sorted(indices):
        print_line()
        for text, style in _format_trace(preview.valid[index]):
            print_line(text, style)
    print_line()
    for text in _format_totals(preview, model_name):
        print_line(text)


def _describe_layout(layout: Layout) -> str:
    responses = layout.responses
    columns_by_role: dict[str, list[Column | None]] = {
        "conversation": [layout.conversation],
        "system": [layout.system],
        "question": [*layout.question],
        "options": [layout.options, *layout.option_columns],
        "images": [*layout.images],
        "reasoning": [response.reasoning for response in responses],
        "response": [column for response in responses for column in (response.column, response.reply)],
        "truncation": [
            *layout.truncation,
            *(column for response in responses for column in response.truncation),
        ],
        "label": [layout.label],
        "gold": [*layout.gold[:1]],
        "teacher": [layout.teacher],
    }
    names = {
        role: ", ".join(map(format_column, filter(None, columns)))
        for role, columns in columns_by_role.items()
    }
    names["gold"] += _OPTION_REFERENCES.get(layout.gold_format.option_reference, "")
    return f"Layout: {layout.name}. " + "; ".join(f"{role} = {text}" for role, text in names.items() if text)


def _abbreviate(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _MAX_TEXT_LENGTH else f"{text[: _MAX_TEXT_LENGTH - 80]} […] {text[-75:]}"


def _format_trace(trace: PreviewTrace) -> Iterator[tuple[str, str]]:
    """Yield the text and style of each line."""
    row, encoded = trace.row, trace.encoded
    details = [
        f"{encoded.n_prompt:,} prompt and {encoded.token_ends[-1]:,} response tokens",
        f"split by {trace.split_mode}",
        *(f"{name} {_abbreviate(row[name])}" for name in ("teacher", "gold") if row[name]),
        *(["truncated"] if row["truncated"] else []),
    ]
    yield f"{row['source']} row {row['row']}: {', '.join(details)}", "bold"
    for message in trace.prompt.messages[-3:]:
        yield f"{message['role']:>9}  {_abbreviate(get_message_text(message, '[image]'))}", "dim"
    *steps, answer = (row["response"][start:end] for start, end in pairwise([0, *encoded.char_ends]))
    lines = [
        (f"{f'step {number}':>9}  {_abbreviate(step)}", color)
        for (number, step), color in zip(enumerate(steps, 1), cycle(_STEP_COLORS))
    ]
    if (omitted_count := len(steps) - 2 * _MAX_STEPS_PER_END) > 1:
        lines[_MAX_STEPS_PER_END:-_MAX_STEPS_PER_END] = [(f"{'':>9}  [{omitted_count:,} more steps]", "dim")]
    yield from lines
    yield f"{'answer':>9}  {_abbreviate(answer)}", "green"


def _format_totals(preview: Preview, model_name: str) -> Iterator[str]:
    valid, rejected = preview.valid, preview.rejected
    files = (
        f"{len(preview.layouts)} of {preview.file_count:,} files" if preview.file_count > 1 else "the file"
    )
    yield f"Up to {preview.rows_per_file:,} rows read from the start of {files}."
    yield f"{len(valid) + len(rejected):,} traces: {len(valid):,} valid, {len(rejected):,} would be rejected."
    for reason, count in preview.reason_counts.most_common():
        yield f"  {reason}: {count:,}"
        for row in [row for row in rejected if row["reason"] == reason][:_MAX_EXAMPLES_PER_REASON]:
            yield f"    {row['source']} row {row['row']}: {row['detail']}"
    if not valid:
        return
    counts_by_name = {
        "Prompt tokens": [trace.encoded.n_prompt for trace in valid],
        "Response tokens": [trace.encoded.token_ends[-1] for trace in valid],
        "Steps": [len(trace.encoded.token_ends) - 1 for trace in valid],
    }
    for name, counts in counts_by_name.items():
        yield f"{name}: median {median(counts):,.0f}, maximum {max(counts):,}, total {sum(counts):,}."
    mode_counts = Counter(trace.split_mode for trace in valid).most_common()
    yield f"Split by: {', '.join(f'{mode} {count:,}' for mode, count in mode_counts)}."
    yield f"Token counts and the length limit are those of {model_name}."
