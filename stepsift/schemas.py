"""Schemas of the tables that stages pass to each other.

`traces`, `spans` and `signals` are aligned: parts of one name hold the same traces in the same order.
"""

import pyarrow as pa

OPENING_TOKENS = 8
"""The number of leading log-probabilities stored for each segment."""
MAX_RANK = 100
"""A token's rank is clipped to this value before it is added to `rank_sum`."""
HIGH_ENTROPY_FRACTION = 0.005
"""The fraction of a trace's tokens, rounded up, that `high_entropy_sum` covers."""
MAX_EMBEDDING_SIZE = 128
"""Wider hidden states are projected to this number of dimensions."""

TRACES = pa.schema(
    {
        "id": pa.string(),
        "question_id": pa.string(),
        "source": pa.string(),
        "row": pa.int64(),
        "candidate": pa.int32(),  # position among the responses of its record, from 0
        "prompt": pa.large_string(),  # `Prompt.to_json()`
        "response": pa.large_string(),
        "step_starts": pa.list_(pa.int32()),  # where the row's own steps begin; null if it gave none
        "teacher": pa.string(),
        "gold": pa.string(),
        "record": pa.large_string(),  # the user's own record, as JSON
        "truncated": pa.bool_(),  # whether generation stopped at a length limit; null if the record does not say
    }
)

REJECTED = pa.schema(
    {
        "source": pa.string(),
        "row": pa.int64(),
        "reason": pa.string(),
        "detail": pa.string(),
        "id": pa.string(),  # null where the row held no trace
    }
)

SPANS = pa.schema(
    {
        "id": pa.string(),
        "question_id": pa.string(),
        "key": pa.string(),  # digest of the scorer's input: tokens, segment ends and images
        "split": pa.string(),  # the mode that segmented this trace
        "tokens": pa.list_(pa.int32()),  # prompt, response, then one end-of-turn token
        "n_prompt": pa.int32(),
        "images": pa.list_(pa.string()),
        # One entry a segment, half-open and within the response. The last segment is the answer.
        "char_start": pa.list_(pa.int32()),
        "char_end": pa.list_(pa.int32()),
        "token_start": pa.list_(pa.int32()),
        "token_end": pa.list_(pa.int32()),
    }
)

# Every column except `key` is null for a trace that has had no forward pass.
SIGNALS = pa.schema(
    {
        "key": pa.string(),
        "end_logp": pa.float32(),  # of the end-of-turn token, which no score of the papers includes
        # One entry a segment.
        "logp_sum": pa.list_(pa.float32()),
        "logp_min": pa.list_(pa.float32()),
        "entropy_sum": pa.list_(pa.float32()),
        "a_ans": pa.list_(pa.float32()),  # NaN for the answer
        "a_hist": pa.list_(pa.float32()),  # NaN for the first step and the answer
        "local_logp": pa.list_(pa.float32()),  # mean, given a window of segments; null unless requested
        # OPENING_TOKENS entries a segment, NaN past its end.
        "opening_logp": pa.list_(pa.float32()),
        # The remaining columns are null in signals that release 0.1.0 computed.
        "rank_sum": pa.list_(pa.float32()),  # per segment: Σ min(1 + logits above the target's, MAX_RANK)
        "brier_sum": pa.list_(pa.float32()),  # per segment: Σ (1 - 2 p(y) + Σ p²)
        "high_entropy_sum": pa.float32(),  # Σ entropy over the trace's highest-entropy tokens
        "embedding": pa.list_(pa.float32()),  # mean final hidden state of the prompt's tokens, not normalized
    }
)
