import tarfile
from pathlib import Path

from stepsift.tokenization.encoder import Encoder
from stepsift.tokenization.spans import tokenize_traces
from stepsift.utils.storage import read_table


def test_traces_keep_the_keys_under_which_the_previous_release_stored_their_signals(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "fixtures" / "release-0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    scores, model_directory = tmp_path / "scores", tmp_path / "ws" / "model"
    spans = tokenize_traces(read_table(scores / "traces.parquet"), Encoder(model_directory), "auto").spans
    assert len(spans) == 60
    assert spans["key"] == read_table(scores / "signals.parquet")["key"]
