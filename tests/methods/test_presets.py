import pytest

from stepsift.errors import StepsiftError
from stepsift.settings.presets import list_presets, load_preset
from tests.support import settings_with


def test_presets_are_valid_settings_with_the_papers_values():
    settings = {name: settings_with(load_preset(name)) for name in list_presets()}
    assert (settings["grace"].select.method, settings["grace"].select.effective_ratio) == ("grace", 0.2)
    program, paper = settings["aslec"], settings["aslec-paper"]
    assert program.aslec.model_dump() == {"intercept": True, "per_teacher": True, "opening_tokens": 2}
    assert (program.steps.split, program.clean.match_gold, program.sft.weight_decay) == ("aslec", True, 0.1)
    assert paper.aslec.model_dump() == {"intercept": False, "per_teacher": False, "opening_tokens": 1}
    assert (paper.warmup.ratio, paper.sft.learning_rate, paper.select.effective_ratio) == (0, 5e-5, None)


def test_an_unknown_preset_names_the_nearest():
    with pytest.raises(StepsiftError, match="Did you mean grace"):
        load_preset("grase")
