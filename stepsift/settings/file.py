"""Reading, changing and writing params.yaml."""

import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML, YAMLError

from stepsift.errors import StepsiftError, format_suggestion
from stepsift.settings import Settings
from stepsift.settings.comments import KeyComments, read_comments
from stepsift.settings.section import Section
from stepsift.settings.selection import BUDGET_KEYS
from stepsift.utils.redaction import register_secrets
from stepsift.utils.storage import atomic_write


def iterate_fields(section: type[Section] = Settings, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yield the dotted key and the field of every setting."""
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from iterate_fields(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


def flatten_settings(settings: Settings) -> dict[str, Any]:
    """Return every value by its dotted key."""
    values = {}
    dumped = settings.model_dump(mode="json")
    for key, _ in iterate_fields():
        section, _, name = key.rpartition(".")
        values[key] = (dumped[section] if section else dumped)[name]
    return values


def load_settings(path: Path) -> Settings:
    """Read and validate a params.yaml. A setting that it omits has its default."""
    try:
        values = _parse_yaml(path.read_bytes())
    except YAMLError as error:
        # The error's own text quotes a fragment of the line, in which a secret could not be recognized.
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        detail = f"line {mark.line + 1}: {problem}" if mark else error
        raise StepsiftError(f"{path} is not valid YAML: {detail}") from None
    if isinstance(values, dict):
        # A section whose lines were all deleted or commented out reads as null.
        values = {name: section for name, section in values.items() if section is not None}
    return _validate_settings(values or {}, f"{path}: ")


@lru_cache(maxsize=2)
def _parse_yaml(data: bytes) -> Any:
    """Parse YAML 1.2, as DVC does, in which 2e-5 is a number. Callers share the result and must not modify it."""
    return YAML(typ="safe").load(data)


def parse_assignments(assignments: Iterable[str] | None) -> dict[str, Any]:
    """Parse `--set KEY=VALUE` options into values by dotted key."""
    values = {}
    fields = dict(iterate_fields())
    for assignment in assignments or ():
        key, equals, text = (piece.strip() for piece in assignment.partition("="))
        if not equals:
            raise StepsiftError(f"--set needs KEY=VALUE, not {assignment!r}.")
        if key not in fields:
            raise StepsiftError(_format_unknown_key(key))
        values[key] = _parse_value(key, text, fields[key].annotation)
    return values


def _parse_value(key: str, text: str, annotation: Any) -> Any:
    types = {get_origin(member) or member for member in (annotation, *get_args(annotation))}
    if text in ("null", "") and type(None) in types:
        return None
    if not types & {list, dict}:
        # pydantic converts the text, so a column named `007` or `a: b` is not taken for YAML.
        return text
    if list in types and not text.startswith("["):
        return [item.strip() for item in text.split(",") if item.strip()]
    try:
        return YAML(typ="safe").load(text if text.startswith(("[", "{")) else f"{{{text}}}")
    except YAMLError as error:
        raise StepsiftError(
            f"{key}: {text!r} is not a list such as [a, b] or a map such as {{a: 1}}."
        ) from error


def override_settings(settings: Settings, values: Mapping[str, Any]) -> Settings:
    """Return a copy of `settings` with the values of some dotted keys replaced."""
    fields = dict(iterate_fields())
    dumped = settings.model_dump()
    # A new budget replaces the old one; giving both at once is still refused.
    if any(values.get(f"select.{name}") is not None for name in BUDGET_KEYS):
        dumped["select"] |= dict.fromkeys(BUDGET_KEYS)
    # So does a new ranking.
    if any(values.get(f"select.{name}") is not None for name in ("method", "by", "candidate_score")):
        dumped["select"] |= {"method": "sift", "by": None, "candidate_score": None}
    for key, value in values.items():
        if key not in fields:
            raise StepsiftError(_format_unknown_key(key))
        section, _, name = key.rpartition(".")
        (dumped[section] if section else dumped)[name] = value
    return _validate_settings(dumped)


def render_settings(settings: Settings, comments: Mapping[str, KeyComments] | None = None) -> str:
    """Return the text of params.yaml. A key without an entry in `comments` gets its field's description."""
    comments = comments or {}
    lines: list[str] = []

    def add_line(key: str, line: str, default_comments: list[str]) -> None:
        key_comments = comments.get(key, KeyComments(default_comments))
        lines.extend([*key_comments.above, f"{line}  {key_comments.inline}".rstrip()])

    current_section = ""
    values = flatten_settings(settings)
    for key, field in iterate_fields():
        section, _, name = key.rpartition(".")
        if section != current_section:
            lines.append("")
            add_line(section, f"{section}:", [])
            current_section = section
        indent = "  " if section else ""
        line = f"{indent}{name}: {json.dumps(values[key], ensure_ascii=False)}"
        add_line(key, line, [f"{indent}# {field.description}"])
    written_keys = {*values, *Settings.model_fields}
    for key, key_comments in comments.items():
        if key not in written_keys:
            lines += filter(None, [*key_comments.above, key_comments.inline])
    return "\n".join(lines) + "\n"


def save_settings(settings: Settings, path: Path) -> None:
    """Write every setting to `path`, keeping its comments. A file that already has them all is not touched."""
    comments = {}
    if path.exists():
        with suppress(StepsiftError):
            stored = load_settings(path)
            if stored == settings and _is_fully_specified(stored):
                return
        comments = read_comments(path)
    with atomic_write(path.resolve()) as temporary_path:
        temporary_path.write_text(render_settings(settings, comments), encoding="utf-8")
        if path.exists():
            shutil.copymode(path, temporary_path)


def _is_fully_specified(section: Section) -> bool:
    """Return whether no value came from a default. DVC reads only what the file spells out."""
    return section.model_fields_set == set(type(section).model_fields) and all(
        _is_fully_specified(value) for _, value in section if isinstance(value, Section)
    )


def _validate_settings(values: Any, error_prefix: str = "") -> Settings:
    try:
        settings = Settings.model_validate(values)
    except ValidationError as error:
        raise StepsiftError(error_prefix + " ".join(map(_format_validation_error, error.errors()))) from None
    for value in flatten_settings(settings).values():
        if isinstance(value, str):
            register_secrets(value)
    return settings


def _format_validation_error(problem: ErrorDetails) -> str:
    key = ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "extra_forbidden":
        return _format_unknown_key(key)
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}".removeprefix(": ")
    message = f"{key or 'The file'} cannot be {problem['input']!r}. {problem['msg']}."
    if problem["type"] == "literal_error":
        message += format_suggestion(str(problem["input"]), problem["ctx"]["expected"].split("'")[1::2])
    return message


def _format_unknown_key(key: str) -> str:
    valid_keys = [name for name, _ in iterate_fields()]
    same_name = [name for name in valid_keys if name.rpartition(".")[2] == key.rpartition(".")[2]]
    return f"There is no setting {key}.{format_suggestion(key, same_name or valid_keys)}"
