"""Selects the fastest scoring backend that reproduces a model's reference results."""

import gc
import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from stepsift.errors import StepsiftError
from stepsift.modeling.attention.interface import PACKED_ATTENTION, set_attention_implementation
from stepsift.modeling.attention.selector import list_attention_backends
from stepsift.modeling.attention.vision import optimize_vision_attention
from stepsift.modeling.backbone import get_backbone
from stepsift.modeling.backends import PackedBackend, PaddedBackend, ReferenceBackend, ScoringBackend
from stepsift.modeling.capabilities import supports_packing
from stepsift.modeling.chunked_lm_head import ChunkedLmHead
from stepsift.modeling.layer_replacement import replace_layers
from stepsift.modeling.lm_head import LmHead
from stepsift.modeling.reference import compute_reference_scores
from stepsift.modeling.self_check import find_failure, require_close
from stepsift.modeling.tokenized_trace import ImageInputs, TokenizedTrace, TokenScores

logger = logging.getLogger(__name__)

_HEAD_SHAPES = {"cpu": (512, 2048), "cuda": (2048, 16384)}
"""The chunk size and the tile size of the LM head, by device type."""


def select_backend(
    load_model: Callable[[], Any],
    image_inputs: ImageInputs | None,
    image_probe: TokenizedTrace | None,
    attention: str = "auto",
) -> ScoringBackend:
    """Return the first backend that passes the self-check, and log why each faster one is not used.

    Args:
        load_model: Returns a newly loaded model. It is called again if the fused layers have to be undone.
        image_inputs: Needed only for traces with images.
        image_probe: A trace with images, if any such trace will be scored.
        attention: The value of `score.attention`.

    Raises:
        StepsiftError: `attention` forces a backend that cannot be used.
    """
    model = load_model()
    if attention == "reference":
        return ReferenceBackend(model, image_inputs)

    def report_rejection(backend_name: str, reason: str) -> None:
        if attention != "auto":
            raise StepsiftError(
                f"score.attention={attention} cannot be used: {reason}. Set score.attention=auto."
            )
        logger.info(f"Not using {backend_name}: {reason}.")

    lm_head = LmHead.from_model(model, model.device)
    if lm_head is None:
        report_rejection("the tiled head", "the model's LM head is not a scaled or soft-capped linear layer")
        return ReferenceBackend(model, image_inputs)
    head = ChunkedLmHead(lm_head, *_HEAD_SHAPES[model.device.type])

    attention_backends = []
    if attention != "padded" and not supports_packing(model):
        report_rejection("packing", "the model has recurrent, convolutional or chunked-attention layers")
    else:
        try:
            attention_backends = list_attention_backends(attention, model.device, model.dtype)
        except NotImplementedError as error:
            report_rejection("packing", str(error))

    def iterate_backends(model: Any) -> Iterator[ScoringBackend]:
        native_attention = model.config.get_text_config()._attn_implementation
        set_attention_implementation(model, PACKED_ATTENTION)
        yield from (PackedBackend(model, image_inputs, head, backend) for backend in attention_backends)
        set_attention_implementation(model, native_attention)
        if attention in ("auto", "padded"):
            yield PaddedBackend(model, image_inputs, head)

    probes = [_build_text_probe(len(lm_head.weight))]
    if image_probe is not None:
        probes.append([image_probe])
        optimize_vision_attention(model)
    expected = [compute_reference_scores(model, trace, image_inputs) for batch in probes for trace in batch]

    def find_backend(model: Any) -> tuple[ScoringBackend | None, dict[str, str]]:
        failures: dict[str, str] = {}
        for backend in iterate_backends(model):
            reason = find_failure(partial(_check_backend, backend, probes, expected))
            if reason is None:
                return backend, failures
            failures[backend.description] = reason
        return None, failures

    replace_layers(get_backbone(model))
    backend, failures = find_backend(model)
    if backend is None:
        fused_reason = [*failures.values()][-1]
        del model
        gc.collect()  # A GPU may not have memory for two copies.
        model = load_model()
        backend, failures = find_backend(model)
        if backend is not None:
            logger.info(f"Not using fused layers: {fused_reason}.")
    for description, reason in failures.items():
        report_rejection(f"the backend '{description}'", reason)
    return backend or ReferenceBackend(model, image_inputs)


def _build_text_probe(vocabulary_size: int) -> list[TokenizedTrace]:
    """Two candidates of one question, then another question. Ids in this range are not special tokens."""
    low, high = min(vocabulary_size // 4, 300), min(vocabulary_size // 2, 3000)
    tokens = np.random.default_rng(0).integers(low, high, (3, 17))
    tokens[1, :5] = tokens[0, :5]
    return [TokenizedTrace(row, 5, np.array([4, 8, 11])) for row in tokens]


def _check_backend(
    backend: ScoringBackend, probes: list[list[TokenizedTrace]], expected: list[TokenScores]
) -> None:
    tolerance = 4e-4 if backend.model.dtype == torch.float32 else 0.15
    remaining = iter(expected)
    for batch in probes:
        results = backend.score_batch(batch), [next(remaining) for _ in batch]
        for name, field_tolerance, scale in (
            ("logp", tolerance, None),
            ("entropy", tolerance, 2.0),
            # Ranks are integers, and bfloat16 logits have ties.
            ("rank", max(2 * tolerance, 0.02), None),
            ("brier", tolerance, 1.0),
            ("a_ans", tolerance, 1.0),
            ("a_hist", tolerance, 1.0),
            # A few prompt tokens are averaged, and rounding may route one of them to another expert.
            ("embedding", 2 * tolerance, None),
        ):
            actual, reference = (np.concatenate([getattr(row, name) for row in rows]) for rows in results)
            require_close(name, actual, reference, field_tolerance, scale)
