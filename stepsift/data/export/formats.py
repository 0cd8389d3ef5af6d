"""Converting traces to the formats that trainers read."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from stepsift.data.messages import get_message_text
from stepsift.data.values import Record, dump_json
from stepsift.errors import StepsiftError
from stepsift.prompt import Message, Prompt
from stepsift.tokenization.responses import parse_response
from stepsift.utils.storage import atomic_write

_SHAREGPT_ROLES = {"user": "human", "assistant": "gpt", "tool": "observation"}
_DATASET_INFO_FILE = "dataset_info.json"


class SubsetFeatures(NamedTuple):
    """What any trace of a subset has. `datasets` needs the same columns and types in every record."""

    has_images: bool = False
    has_tools: bool = False
    has_loss_flags: bool = False
    has_tool_calls: bool = False


def build_trl_record(
    prompt: Prompt, response: str, image_paths: list[str], features: SubsetFeatures
) -> Record:
    """Return a record of TRL's conversational language-modeling format."""
    messages = build_trl_messages([*prompt.messages, {"role": "assistant", "content": response}], features)
    return {"messages": messages} | build_trl_extras(prompt, image_paths, features)


def build_trl_messages(messages: list[Message], features: SubsetFeatures) -> list[Message]:
    """Return `Prompt` messages as TRL reads them, with tool calls as objects for the chat template to render."""
    trl_messages = []
    for message in messages:
        fields: Message = dict(_get_loss_flag(message, features))
        content = message["content"]
        if features.has_tool_calls and message["role"] == "assistant" and isinstance(content, str):
            _, reply, calls = parse_response(content)
            if reply and calls:
                content = content[: reply.stop].rstrip()
                fields["tool_calls"] = [{"type": "function", "function": call} for call in calls]
        content = _build_parts(content) if features.has_images else content
        trl_messages.append({"role": message["role"], "content": content} | fields)
    return trl_messages


def build_trl_extras(prompt: Prompt, image_paths: list[str], features: SubsetFeatures) -> Record:
    """Return the columns `images` and `tools`, if the subset needs them."""
    record: Record = {"images": image_paths} if features.has_images else {}
    return record | ({"tools": dump_json(prompt.tools or [])} if features.has_tools else {})


def build_sharegpt_record(
    prompt: Prompt, response: str, image_paths: list[str], features: SubsetFeatures
) -> Record:
    """Return a ShareGPT record. LLaMA-Factory skips one whose turns do not alternate, starting with the user."""
    system_texts: list[str] = []
    turns: list[dict[str, Any]] = []
    for message in [*prompt.messages, {"role": "assistant", "content": response}]:
        text, is_assistant = get_message_text(message, "<image>"), message["role"] == "assistant"
        if message["role"] == "system":
            system_texts.append(text)
            continue
        if is_assistant and not turns:
            turns.append({"from": "human", "value": ""})
        if turns and (turns[-1]["from"] == "gpt") == is_assistant:
            turns[-1]["value"] += "\n" + text
        else:
            turns.append({"from": _SHAREGPT_ROLES[message["role"]], "value": text})
        turns[-1] |= _get_loss_flag(message, features)
    record: Record = {
        "conversations": list(map(_convert_function_call, turns)),
        "system": "\n".join(system_texts),
    }
    if features.has_images:
        record["images"] = image_paths
    if features.has_tools:
        record["tools"] = dump_json([tool["function"] for tool in prompt.tools]) if prompt.tools else ""
    return record


TRAINER_FORMATS: dict[str, Callable[[Prompt, str, list[str], SubsetFeatures], Record]] = {
    "trl": build_trl_record,
    "sharegpt": build_sharegpt_record,
}


def read_dataset_info(subset_path: Path) -> dict[str, Any]:
    """Return LLaMA-Factory's registry beside `subset_path`.

    Raises:
        StepsiftError: The file is something else, or its entry for the subset's name describes another dataset.
    """
    path = subset_path.with_name(_DATASET_INFO_FILE)
    if subset_path.name == _DATASET_INFO_FILE:
        raise StepsiftError(f"{path} is LLaMA-Factory's registry of datasets. Give the subset another name.")
    try:
        registry = orjson.loads(path.read_bytes()) if path.exists(follow_symlinks=False) else {}
    except OSError, orjson.JSONDecodeError:
        registry = None
    if not isinstance(registry, dict) or not all(isinstance(entry, dict) for entry in registry.values()):
        raise StepsiftError(f"{path} is not a LLaMA-Factory registry. Write the subset to another directory.")
    if subset_path.stem in registry and registry[subset_path.stem].get("file_name") != subset_path.name:
        raise StepsiftError(
            f"{path} has another dataset named {subset_path.stem}. Give the subset another name."
        )
    return registry


def register_dataset(subset_path: Path, features: SubsetFeatures) -> None:
    """Add a ShareGPT subset to the `dataset_info.json` beside it, keeping the other entries."""
    registry = read_dataset_info(subset_path)
    columns = {"messages": "conversations", "system": "system"}
    columns |= {"images": "images"} if features.has_images else {}
    columns |= {"tools": "tools"} if features.has_tools else {}
    entry = {"file_name": subset_path.name, "formatting": "sharegpt", "columns": columns}
    if (entry := registry.get(subset_path.stem, {}) | entry) == registry.get(subset_path.stem):
        return
    with atomic_write(subset_path.with_name(_DATASET_INFO_FILE).resolve()) as temporary_path:
        options = orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE
        temporary_path.write_bytes(orjson.dumps(registry | {subset_path.stem: entry}, option=options))


def _convert_function_call(turn: dict[str, Any]) -> dict[str, Any]:
    """ShareGPT has a role for a turn of only tool calls, and none for calls that follow text."""
    if turn["from"] != "gpt" or not turn["value"].startswith("<tool_call>"):
        return turn
    if not (calls := parse_response(turn["value"]).tool_calls):
        return turn
    return turn | {"from": "function_call", "value": dump_json(calls[0] if len(calls) == 1 else calls)}


def _build_parts(content: str | list[Record]) -> list[Record]:
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return [{"type": part["type"], "text": part.get("text")} for part in parts]


def _get_loss_flag(message: Message, features: SubsetFeatures) -> dict[str, int]:
    is_flagged = features.has_loss_flags and message["role"] == "assistant"
    return {"weight": message.get("weight", 1)} if is_flagged else {}
