import numpy as np
import torch

from stepsift.modeling.exact_gradients import compute_exact_alignments
from stepsift.modeling.tokenized_trace import compute_alignments
from tests.families import build_tiny_model
from tests.modeling.support import generate_traces


def test_exact_cosines_equal_those_of_whole_flattened_gradients():
    model, trace = build_tiny_model("llama"), generate_traces()[0]
    tokens, gradients = torch.tensor(trace.tokens).long()[None], []
    for start, end in zip(trace.segment_starts, trace.segment_ends, strict=True):
        labels = torch.full_like(tokens, -100)
        segment = slice(trace.n_prompt + start, trace.n_prompt + end)
        labels[:, segment] = tokens[:, segment]
        model.zero_grad()
        model(input_ids=tokens, labels=labels).loss.backward()
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).numpy())
    assert len(gradients) > 3
    np.testing.assert_allclose(
        compute_exact_alignments(model, trace), compute_alignments(np.stack(gradients)), atol=1e-4
    )
