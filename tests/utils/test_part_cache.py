import pytest

from stepsift.utils.part_cache import PartCache


def write_value(text):
    return lambda directory: (directory / "value").write_text(text)


def test_valid_entry_is_not_computed_again(tmp_path):
    PartCache(tmp_path).get_or_compute("key", write_value("first"))
    entry = PartCache(tmp_path).get_or_compute("key", write_value("second"))
    assert (entry / "value").read_text() == "first"


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda entry: (entry / "value").write_text("frist"),
        lambda entry: (entry / "value").unlink(),
        lambda entry: (entry / "extra").touch(),
        lambda entry: (entry / "checksum").unlink(),
    ],
)
def test_corrupt_entry_is_computed_again(tmp_path, corrupt):
    cache = PartCache(tmp_path)
    corrupt(cache.get_or_compute("key", write_value("first")))
    assert (cache.get_or_compute("key", write_value("second")) / "value").read_text() == "second"
    assert cache.is_valid("key")


def test_failed_computation_leaves_no_entry(tmp_path):
    def fail(directory):
        write_value("partial")(directory)
        raise OSError

    with pytest.raises(OSError):
        PartCache(tmp_path).get_or_compute("key", fail)
    assert list(tmp_path.iterdir()) == []


def test_prune_keeps_only_requested_entries(tmp_path):
    for key in ("old", "current"):
        PartCache(tmp_path).get_or_compute(key, write_value(key))
    cache = PartCache(tmp_path)
    assert cache.is_valid("current")
    cache.prune()
    assert [entry.name for entry in tmp_path.iterdir()] == ["current"]
