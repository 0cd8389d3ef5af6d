import pytest

from stepsift.utils import code_version

SOURCES = {
    "stage.py": """
import jinja2
import stepsift.plain
from stepsift import sibling
from stepsift.config import Config

def run(name):
    from stepsift.lazy import value
    loader = jinja2.PackageLoader("stepsift.pages")
    return import_module(f"stepsift.plugins.{name}"), WorkerProcess("stepsift.worker:run"), value
""",
    "plain.py": "A = 1",
    "sibling.py": "A = 1",
    "lazy.py": "from stepsift.indirect import value",
    "indirect.py": "value = 1",
    "worker.py": "A = 1",
    "unused.py": "A = 1",
    "config/__init__.py": "Config = dict",
    "config/unused.py": "A = 1",
    "plugins/__init__.py": "",
    "plugins/first.py": "A = 1",
    "pages/__init__.py": "",
    "pages/templates/page.jinja": "<p>",
}


def clear_process_caches():
    for function in vars(code_version).values():
        if hasattr(function, "cache_clear"):
            function.cache_clear()


@pytest.fixture
def compute_version(tmp_path, monkeypatch):
    """Returns a function that writes files to a small package, and computes its version as a new process would."""
    monkeypatch.setattr(code_version, "_PACKAGE_DIRECTORY", tmp_path / "stepsift")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def compute(sources, **options):
        for name, text in sources.items():
            (tmp_path / "stepsift" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "stepsift" / name).write_text(text)
        clear_process_caches()
        return code_version.compute_code_version("stepsift.stage", **options)

    yield compute
    clear_process_caches()


@pytest.mark.parametrize("name", [*SOURCES, "plugins/added.py", "pages/templates/added.css"])
def test_version_follows_exactly_the_files_in_use(compute_version, name):
    before = compute_version(SOURCES)
    after = compute_version({name: SOURCES.get(name, "") + "\nB = 2"})
    assert (before == after) == name.endswith("unused.py")


def test_comments_docstrings_formatting_and_logging_are_ignored(compute_version):
    before = compute_version(SOURCES | {"indirect.py": "def f(a):\n    return [a, 1]"})
    edited = '"""Module."""\n# Comment.\ndef f(a):\n    "Text."\n    logger.info(a)\n    return [\n  a, 1,]'
    assert compute_version({"indirect.py": edited}) == before


def test_version_follows_library_versions(compute_version, monkeypatch):
    before = compute_version(SOURCES, libraries=("numpy",))
    monkeypatch.setattr(code_version, "version", lambda library: "0.1")
    assert compute_version({}, libraries=("numpy",)) != before


def test_unchanged_files_are_not_parsed_again(compute_version, monkeypatch):
    before = compute_version(SOURCES)
    monkeypatch.delattr(code_version, "_parse_source")
    assert compute_version({}) == before


def test_corrupt_cache_entries_are_ignored(compute_version, tmp_path):
    before = compute_version(SOURCES)
    for entry in (tmp_path / "cache/stepsift/code_versions").iterdir():
        entry.write_bytes(entry.read_bytes()[:9])
    assert compute_version({}) == before


def test_missing_module_raises():
    with pytest.raises(ModuleNotFoundError):
        code_version.compute_code_version("stepsift.tasks.missing")
