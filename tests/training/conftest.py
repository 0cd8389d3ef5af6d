import pytest

from stepsift.artifacts import Artifacts
from tests.chat_templates import CHATML, save_byte_model


@pytest.fixture(scope="session")
def byte_model(tmp_path_factory):
    """The directory of a random Llama with one token per byte. It pads with its end-of-turn token."""
    return save_byte_model(tmp_path_factory.mktemp("byte-model"), CHATML, "<|im_end|>")


@pytest.fixture
def artifacts(tmp_path):
    return Artifacts.from_workspace(tmp_path)
