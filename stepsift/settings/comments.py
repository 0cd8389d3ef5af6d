"""Reading the comments of params.yaml by key, so that rewriting the file keeps them."""

import codecs
from dataclasses import dataclass, field
from pathlib import Path

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.events import ScalarEvent
from ruamel.yaml.nodes import MappingNode


@dataclass
class KeyComments:
    above: list[str] = field(default_factory=list)
    """Whole lines, with their indentation."""
    inline: str = ""


def read_comments(path: Path) -> dict[str, KeyComments]:
    """Return the comments of each section and dotted key in the file. Those after the last key are under "".

    A comment line belongs to the next key, and a comment that follows a value belongs to that value's key.
    """
    data = path.read_bytes()
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    text = data.decode(encoding, errors="replace").replace("\r\n", "\n")
    try:
        key_by_line = _locate_keys(text)
        masked_text = _mask_scalars(text)
    except YAMLError:
        return {}
    comments = {key: KeyComments() for key in ("", *key_by_line.values())}
    pending: list[str] = []
    current = comments[""]
    for number, (line, masked_line) in enumerate(zip(text.split("\n"), masked_text.split("\n"), strict=True)):
        code = masked_line.partition("#")[0]
        comment = line[len(code) :]
        if number in key_by_line:
            current = comments[key_by_line[number]]
            current.above, current.inline, pending = pending, comment, []
        elif comment and not code.strip():
            pending.append(line)
        elif comment:
            current.above.append(f"  {comment}")
    comments[""].above += pending
    return comments


def _locate_keys(text: str) -> dict[int, str]:
    """Return the first section name or dotted key on each line that has one, by line number."""
    root = YAML(typ="safe", pure=True).compose(text)
    key_by_line: dict[int, str] = {}
    for name, section in root.value if isinstance(root, MappingNode) else ():
        key_by_line.setdefault(name.start_mark.line, str(name.value))
        for child, _ in section.value if isinstance(section, MappingNode) else ():
            key_by_line.setdefault(child.start_mark.line, f"{name.value}.{child.value}")
    return key_by_line


def _mask_scalars(text: str) -> str:
    """Replace each `#` inside a scalar, so that the remaining ones start comments."""
    characters = list(text)
    for event in YAML(typ="safe", pure=True).parse(text):
        if isinstance(event, ScalarEvent):
            span = slice(event.start_mark.index, event.end_mark.index)
            characters[span] = text[span].replace("#", "_")
    return "".join(characters)
