from types import SimpleNamespace

import pytest

from stepsift.workspace import devices
from stepsift.workspace.devices import DeviceSlots, count_cpu_slots, get_thread_limit
from tests.support import settings_with


@pytest.mark.parametrize(
    ("weight_megabytes", "cores", "memory_gigabytes", "expected_threads", "expected_slots"),
    [(2, 2, 8, 1, 2), (2, 64, 8, 1, 7), (256, 2, 64, 16, 1), (256, 64, 64, 16, 4), (256, 64, 9, 16, 2)],
)
def test_cpu_slots_follow_cores_and_memory_and_threads_follow_only_the_model(
    tmp_path, monkeypatch, weight_megabytes, cores, memory_gigabytes, expected_threads, expected_slots
):
    (tmp_path / "config.json").write_text("{}")
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.truncate(weight_megabytes << 20)
    monkeypatch.setattr("os.process_cpu_count", lambda: cores)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=memory_gigabytes << 30))
    monkeypatch.setattr(devices, "_CGROUP_MEMORY_LIMIT", tmp_path / "missing")
    settings = settings_with({"model.name": str(tmp_path)})
    assert (get_thread_limit(settings), count_cpu_slots(settings)) == (expected_threads, expected_slots)


def test_only_stages_with_a_thread_limit_share_a_cpu():
    slots = DeviceSlots([], 1, lambda: 2)
    assert [slots.try_acquire(name, "slot", True) is not None for name in "abc"] == [True, True, False]
    slots.release("a")
    assert slots.try_acquire("own", "slot", False) is None
    assert slots.try_acquire("score", "all", True) is None
    slots.release("b")
    assert slots.try_acquire("own", "slot", False) == {}
    assert slots.try_acquire("c", "slot", True) is None
    assert slots.try_acquire("report", None, True) == {}


@pytest.mark.parametrize(("gpus", "expected"), [("0", [None]), ("012", [None]), ("01234", ["0,1", "2,3"])])
def test_gpus_form_whole_groups(gpus, expected):
    slots = DeviceSlots(list(gpus), 2, pytest.fail)
    environments = [slots.try_acquire(name, "slot", True) for name in "abc"]
    assert [item.get("CUDA_VISIBLE_DEVICES") for item in environments if item is not None] == expected
