from dataclasses import replace

import numpy as np
import pytest
import torch

from stepsift.modeling.reference import compute_reference_scores
from stepsift.modeling.self_check import MismatchError, require_close, run_self_check
from tests.families import build_tiny_model
from tests.modeling.support import assert_close_in_bfloat16, generate_traces


@pytest.mark.parametrize("actual", [[1.5, 1.5, np.nan], [1, 2, 3], [1, np.nan, np.nan], [1, 2]])
def test_opposite_errors_misplaced_nans_and_other_shapes_are_mismatches(actual):
    expected = np.array([1, 2, np.nan])
    require_close("logp", expected + 0.04, expected, 0.1)
    with pytest.raises(MismatchError, match="logp has"):
        require_close("logp", np.array(actual), expected, 0.1)


def test_a_failed_check_logs_its_reason(caplog):
    assert run_self_check("packing", lambda: None)
    assert not run_self_check("packing", lambda: require_close("logp", [1.0], [2.0], 0.1, scale=1))
    assert not run_self_check("batching", lambda: {}["cache"])
    assert caplog.messages == [
        "Not using packing: logp has an RMS error of 1, above the limit of 0.1.",
        "Not using batching: KeyError: 'cache'.",
    ]


def test_running_out_of_memory_is_not_a_failed_check():
    def allocate():
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        run_self_check("packing", allocate)


@pytest.mark.parametrize("name", ["logp", "a_ans", "a_hist"])
def test_the_bfloat16_assertion_detects_errors_that_cancel(name):
    expected = compute_reference_scores(
        build_tiny_model("llama"), max(generate_traces(), key=lambda t: len(t.targets))
    )
    values = getattr(expected, name)
    altered = replace(expected, **{name: values + 0.1 * (-1) ** np.arange(len(values))})
    with pytest.raises(AssertionError, match=name):
        assert_close_in_bfloat16([altered], [expected])
