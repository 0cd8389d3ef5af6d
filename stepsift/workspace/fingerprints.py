"""Digests of the stage inputs that DVC does not track: code, libraries and models."""

import ast
import re
import sys
import sysconfig
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

from stepsift.data.readers.digests import FileDigestCache
from stepsift.grading.grader import LIBRARIES as GRADING_LIBRARIES
from stepsift.modeling.loading import get_adapter_base, resolve_model
from stepsift.utils.code_version import compute_code_version, compute_source_digest
from stepsift.utils.storage import compute_digest, compute_file_digest

_TOKENIZATION = ("transformers", "tokenizers", "jinja2", "pillow")
STAGE_LIBRARIES = {
    "quality_gate": (),
    "ingest": ("pillow", "datasketch", *GRADING_LIBRARIES),
    "validate": _TOKENIZATION,
    "debias": ("numpy", "pandas", "scipy", *GRADING_LIBRARIES),
    "select": ("numpy", "pandas", "duckdb"),
    "sft": ("torch", "accelerate", "peft", *_TOKENIZATION),
    "evaluate": ("torch", "peft", *_TOKENIZATION, *GRADING_LIBRARIES),
    "report": ("numpy", "scipy", "matplotlib", "math-core", "jinja2"),
}
"""The stages that follow their code, with the libraries whose versions can change their results."""

_COMMIT = re.compile(r"[0-9a-f]{40}")
_MODEL_SUFFIXES = (".safetensors", ".bin", ".json", ".jinja", ".model", ".tiktoken", ".txt")


def get_stage_code_version(stage: str) -> str:
    """Return the version of the code and libraries of a stage in `STAGE_LIBRARIES`."""
    # An f-string would name the package, and put every stage into the code version of this module's importers.
    return compute_code_version(".".join(["stepsift", "tasks", stage]), libraries=STAGE_LIBRARIES[stage])


def compute_user_code_version(function: str) -> str:
    """Return a digest of the module of `module:function` or `file.py:function`, and the user's modules it imports.

    Modules are found as `load_function` finds them, and nothing is executed. Installed packages are not followed,
    except the function's own. A module that cannot be found is left for its stage to report.
    """
    module, directory = function.rpartition(":")[0], Path()
    if module.endswith(".py"):
        module, directory = Path(module).stem, Path(module).expanduser().parent
    search_path = [*sys.path, str(directory.resolve())]
    library_directories = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    digests: dict[str, str] = {}
    pending = [module]
    while pending:
        name = pending.pop()
        package = name.partition(".")[0]
        if name in digests or package == "stepsift" or (path := _find_module_file(name, search_path)) is None:
            continue
        if package != module.partition(".")[0] and any(map(path.is_relative_to, library_directories)):
            continue
        parent = name.rpartition(".")[0]
        try:
            digests[name] = compute_source_digest(path)
            pending += [parent, *_list_imports(path, name if path.name == "__init__.py" else parent)]
        except SyntaxError, ValueError, ImportError:  # It is compiled, or its stage will report the error.
            digests[name] = compute_file_digest(path)
    return compute_digest(digests)


def _find_module_file(module: str, directories: list[str]) -> Path | None:
    origin = None
    for name in module.split("."):
        if not name or (spec := PathFinder.find_spec(name, directories)) is None:
            return None
        origin = spec.origin
        directories = [str(Path(directory, name)) for directory in directories]
    return Path(origin) if origin and Path(origin).is_file() else None


def _list_imports(path: Path, package: str) -> list[str]:
    modules = []
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            modules += [base, *(f"{base}.{alias.name}" for alias in node.names)]
    return modules


def get_model_identity(name: str, revision: str | None, digests: FileDigestCache) -> dict[str, Any]:
    """Return a Hub model's name and commit, or a digest of a local model's files."""
    if Path(name).expanduser().is_dir():
        return {"files": _compute_model_digest(resolve_model(name), digests)}
    # A commit needs no lookup, so a refresh with nothing to compute works while the Hub is down.
    is_pinned = revision is not None and _COMMIT.fullmatch(revision)
    return {"name": name, "revision": revision if is_pinned else resolve_model(name, revision).name}


def _compute_model_digest(directory: Path, digests: FileDigestCache) -> str:
    files = {
        path.name: digests.get_digest(path) for path in directory.iterdir() if path.suffix in _MODEL_SUFFIXES
    }
    base = get_adapter_base(directory)
    return compute_digest(files, base and _compute_model_digest(base, digests))
