import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from stepsift.modeling.attention import sdpa
from stepsift.modeling.attention.blocked import BlockedAttention
from stepsift.modeling.attention.streamed import StreamedAttention
from stepsift.modeling.kernels import dot_product
from stepsift.modeling.packing import Pack, plan_packed_batches
from stepsift.modeling.tokenized_trace import TokenizedTrace
from tests.modeling.support import generate_traces


def build_trace(tokens, n_prompt=1, images=()):
    return TokenizedTrace(np.array([*tokens, 9]), n_prompt, np.array([len(tokens) - n_prompt]), images)


# Two token ids make shared prefixes, and traces within traces, common.
batches = st.lists(
    st.lists(st.integers(1, 2), min_size=2, max_size=12).map(build_trace), min_size=1, max_size=6
)


def test_a_prompt_is_packed_once():
    pack = Pack.from_traces(
        [build_trace([5, 6, 7], 2), build_trace([5, 6, 8], 2), build_trace([4, 4])], multiple=8
    )
    assert pack.tokens.tolist() == [5, 6, 7, 8, 4, 4, 0, 0]
    assert pack.positions.tolist() == [0, 1, 2, 2, 0, 1, 0, 0]
    assert pack.subtree_ends.tolist() == [4, 4, 3, 4, 6, 6, 7, 8]


def test_equal_tokens_with_other_images_share_nothing():
    traces = [
        build_trace([5, 6, 7], 2, ("a",)),
        build_trace([5, 6, 7], 2, ("b",)),
        build_trace([5, 6, 8], 2, ("a",)),
    ]
    assert sorted(plan_packed_batches(traces, 100, 100)) == [[0, 2], [1]]


@pytest.mark.parametrize("uses_sdpa", [False, True])
@settings(max_examples=40)
@given(batch=batches, window=st.sampled_from([None, 1, 3, 12]))
def test_attention_on_a_pack_equals_attention_on_each_trace(uses_sdpa, batch, window):
    pack = Pack.from_traces(batch, 4)
    torch.manual_seed(0)
    query, key, value = (torch.randn(len(pack.tokens), heads, 4) for heads in (4, 2, 2))
    blocked = BlockedAttention(pack, 4)
    attention = sdpa.SdpaAttention(pack, blocked) if uses_sdpa else blocked
    actual = attention(query, key, value, 0.5, window, None)
    for trace, indices in zip(batch, pack.token_indices, strict=True):
        assert pack.tokens[indices].tolist() == trace.inputs.tolist()
        mask = torch.ones(len(indices), len(indices), dtype=torch.bool).tril().triu(1 - (window or 99))
        unpacked = (tensor[indices].transpose(0, 1) for tensor in (query, key, value))
        expected = scaled_dot_product_attention(*unpacked, mask, enable_gqa=True).transpose(0, 1)
        torch.testing.assert_close(actual[indices], expected)


def test_sdpa_is_preferred_for_long_traces_that_share_little():
    def is_sdpa_faster(prompt, response_length):
        return sdpa.is_faster_than_blocked(
            Pack.from_traces(
                [build_trace([1] * prompt + [token] * response_length, prompt) for token in (2, 3, 4)]
            )
        )

    assert is_sdpa_faster(100, 2000)
    assert not is_sdpa_faster(100, 200)
    assert not is_sdpa_faster(2000, 200)


def test_a_long_trace_needs_few_shapes_of_product():
    plan = BlockedAttention(Pack.from_traces([build_trace([1] * 32_000)], 128), 128)._build_plan(
        None, 1, torch.device("cpu")
    )
    assert len({len(product.keys) for product in plan.products}) <= 50


@given(batches)
def test_flash_runs_end_with_their_own_queries(batch):
    pack = Pack.from_traces(batch)
    keys, ends = pack.get_runs()
    assert ends[-1] == len(pack.tokens)
    for indices, start, end in zip(keys, [0, *ends], ends, strict=False):
        assert indices[start - end :].tolist() == list(range(start, end))
        assert pack.positions[indices].tolist() == list(range(len(indices)))


@pytest.mark.parametrize("target", [1, 10, 1000])
@given(batch=batches)
def test_each_trace_is_in_one_batch(batch, target):
    actual = [index for indices in plan_packed_batches(batch, target, 2 * target) for index in indices]
    assert sorted(actual) == list(range(len(batch)))


@pytest.mark.skipif(not dot_product.is_fastest(), reason="needs AVX-512 BF16")
@pytest.mark.parametrize("window", [None, 1, 100])
@pytest.mark.parametrize(("heads", "key_heads", "dim"), [(9, 3, 64), (2, 2, 128), (7, 1, 64)])
def test_streamed_attention_equals_blocked_attention_in_float32(heads, key_heads, dim, window):
    pack = Pack.from_traces(generate_traces(max_length=400), 32)
    torch.manual_seed(0)
    inputs = [torch.randn(len(pack.tokens), count, dim).bfloat16() for count in (heads, key_heads, key_heads)]
    actual = StreamedAttention(pack)(*inputs, 0.3, window, None).float()
    expected = BlockedAttention(pack, 32)(*(tensor.float() for tensor in inputs), 0.3, window, None)
    used_indices = np.unique(np.concatenate(pack.token_indices))
    torch.testing.assert_close(actual[used_indices], expected[used_indices], atol=0.015, rtol=0.01)
