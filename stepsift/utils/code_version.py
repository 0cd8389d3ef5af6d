"""The version of a piece of code, for use in cache keys."""

import ast
import os
import re
import sys
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import orjson

from stepsift.utils.storage import compute_digest, compute_file_digest

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# "stepsift.a.b", "stepsift.a.b:function", or the "stepsift.a." that starts an f-string.
_MODULE_REFERENCE = re.compile(r"(stepsift(?:\.\w+)+)(?:\.|:\w+)?")


@cache
def compute_code_version(*modules: str, libraries: tuple[str, ...] = ()) -> str:
    """Return a digest of `modules`, the stepsift code that they use, and the versions of `libraries`.

    A module uses the modules that it imports or names in a string. A package that is imported as an object or
    named in a string stands for all of its modules and its `templates` directory, since any of them may be
    loaded by name. Comments, docstrings, formatting and `logger` calls do not count. No module is imported.

    Raises:
        ModuleNotFoundError: A name in `modules` does not exist.
    """
    if missing := [module for module in modules if _find_source(module) is None]:
        raise ModuleNotFoundError(f"No module named {missing[0]!r}.")
    digests: dict[str, Any] = {}
    pending = [(module, True) for module in modules]
    while pending:
        module, include_contents = pending.pop()
        if (path := _find_source(module)) is None:
            continue
        if include_contents and path.name == "__init__.py" and f"{module}/" not in digests:
            templates = (file for file in path.parent.glob("templates/**/*") if file.is_file())
            digests[f"{module}/"] = {
                file.relative_to(path.parent).as_posix(): compute_file_digest(file) for file in templates
            }
            pending += [(f"{module}.{file.stem}", False) for file in path.parent.glob("[!_.]*.py")]
        if module not in digests:
            digests[module], references = _inspect_source(path)
            for name, attribute in references:
                is_submodule = attribute is not None and _find_source(f"{name}.{attribute}") is not None
                pending.append((f"{name}.{attribute}", True) if is_submodule else (name, attribute is None))
    return compute_digest(digests, {library: _get_library_version(library) for library in libraries})


def compute_source_digest(path: Path) -> str:
    """Return a digest of one Python file that ignores comments, docstrings, formatting and `logger` calls."""
    return _parse_source(path.read_bytes())[0]


def get_user_cache_directory() -> Path:
    """Return the directory for disposable files that all of this user's workspaces share."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stepsift"


@cache
def _get_library_version(library: str) -> str:
    return version(library)


@cache
def _inspect_source(path: Path) -> tuple[str, list[tuple[str, str | None]]]:
    """Return `_parse_source` of a file, from the user's cache if these bytes were parsed before."""
    key = compute_digest(compute_file_digest(path), compute_file_digest(Path(__file__)), sys.version)
    entry = get_user_cache_directory() / "code_versions" / key
    with suppress(OSError, ValueError):  # A missing or partly written entry is computed again.
        digest, references = orjson.loads(entry.read_bytes())
        return digest, references
    result = _parse_source(path.read_bytes())
    with suppress(OSError):  # The home directory may be read-only.
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.write_bytes(orjson.dumps(result))
    return result


def _parse_source(source: bytes) -> tuple[str, list[tuple[str, str | None]]]:
    """Return the digest of `source`, and a (module, imported name or None) pair for each reference to stepsift."""
    tree = ast.parse(source)
    references: list[tuple[str, str | None]] = []
    for node in ast.walk(tree):
        for field in ("body", "orelse", "finalbody"):
            if isinstance(statements := getattr(node, field, None), list):
                statements[:] = [statement for statement in statements if _affects_result(statement)]
        match node:
            case ast.ImportFrom(module=str(module), names=names):
                references += [(module, alias.name) for alias in names]
            case ast.Import(names=names):
                references += [(alias.name, None) for alias in names]
            case ast.Constant(value=str(text)) if reference := _MODULE_REFERENCE.fullmatch(text):
                references.append((reference[1], None))
    return compute_digest(ast.dump(tree)), [
        pair for pair in references if pair[0].split(".")[0] == "stepsift"
    ]


def _affects_result(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(ast.Constant() | ast.Call(ast.Attribute(ast.Name("logger")))):
            return False
    return True


@cache
def _find_source(module: str) -> Path | None:
    if module == "stepsift":  # The root only re-exports the Python interface.
        return None
    _, top_level, *rest = module.split(".")
    directory = _PACKAGE_DIRECTORY / top_level
    if top_level in ("flows", "tasks"):  # These lie outside the package directory in a source checkout.
        spec = find_spec(f"stepsift.{top_level}")
        assert spec is not None and spec.origin is not None
        directory = Path(spec.origin).parent
    base = directory.joinpath(*rest)
    # The listing is compared, since a case-insensitive file system finds `ranker.py` for the class `Ranker`.
    candidates = (base.with_suffix(".py"), base / "__init__.py")
    return next((path for path in candidates if path.exists() and path in path.parent.iterdir()), None)
