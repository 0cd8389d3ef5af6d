from pathlib import Path

import pytest
from hypothesis import settings

import stepsift  # noqa: F401  Turns telemetry off before any test imports a library.
from stepsift.utils.logs import configure_logging
from tests.support import SMOLLM, save_tiny_llama

configure_logging()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_data():
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("needs the real data in ../shared/data")
    return directory


@pytest.fixture(scope="session")
def smollm():
    from stepsift.modeling.loading import resolve_model

    return resolve_model(SMOLLM)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The directory of a two-layer Llama with random weights and SmolLM2's tokenizer."""
    return save_tiny_llama(tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture
def set_threads():
    """Return a function that sets PyTorch's thread count until the test ends."""
    import torch

    threads = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(threads)


def _get_group(item):
    return item.path.stem if item.path.parent.name == "tests" else item.path.parent.name


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The tests of a directory share costly fixtures, so they stay on one pytest-xdist worker.

    The slowest groups start first, so that the workers end together.
    """
    slowest = {"flows": 0, "api": 1, "training": 2, "modeling": 3, "scoring": 4, "test_docs": 5}
    items.sort(key=lambda item: slowest.get(_get_group(item), len(slowest)))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_get_group(item)))
