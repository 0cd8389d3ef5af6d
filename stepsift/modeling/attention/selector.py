"""The attention backends for packs, and the choice between them for scoring and for training."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from stepsift.modeling.attention import sdpa
from stepsift.modeling.attention.blocked import BlockedAttention, choose_block_size
from stepsift.modeling.attention.bucketed import BucketedAttention
from stepsift.modeling.attention.flash import FlashAttention
from stepsift.modeling.attention.interface import PackAttention
from stepsift.modeling.attention.streamed import StreamedAttention
from stepsift.modeling.attention.training import TrainingAttention, check_flash_gradients
from stepsift.modeling.kernels import dot_product
from stepsift.modeling.packing import Pack
from stepsift.modeling.tokenized_trace import TokenizedTrace

logger = logging.getLogger(__name__)

# The streamed kernel is single-threaded, so it needs nearly every core to have a batch of its own.
_MAX_STREAMED_THREADS = 16


@dataclass(frozen=True)
class AttentionBackend:
    name: str
    """Its value of `score.attention`."""
    prepare_batch: Callable[[list[TokenizedTrace], torch.device], tuple[Pack, PackAttention]]
    """Packs a batch, with the padding that this backend needs, and builds the attention for that pack."""
    requirement: str = ""
    is_supported: Callable[[torch.device, torch.dtype], bool] = lambda device, dtype: True
    """Whether `requirement` is met. Support for a given model is established by the self-check."""
    is_fast: Callable[[torch.dtype], bool] = lambda dtype: True
    """Whether `auto` considers this backend."""


def _prepare_flash(batch: list[TokenizedTrace], device: torch.device) -> tuple[Pack, PackAttention]:
    pack = Pack.from_traces(batch)
    return pack, FlashAttention(pack, device)


def _prepare_streamed(batch: list[TokenizedTrace], device: torch.device) -> tuple[Pack, PackAttention]:
    # Padding limits the number of distinct shapes, since oneDNN builds a kernel for each.
    pack = Pack.from_traces(batch, 16)
    return pack, StreamedAttention(pack)


def _prepare_blocked(batch: list[TokenizedTrace], device: torch.device) -> tuple[Pack, PackAttention]:
    block_size = choose_block_size(max(len(trace.tokens) for trace in batch))
    pack = Pack.from_traces(batch, block_size)
    return pack, BlockedAttention(pack, block_size)


def _prepare_sdpa(batch: list[TokenizedTrace], device: torch.device) -> tuple[Pack, PackAttention]:
    pack, blocked = _prepare_blocked(batch, device)
    return pack, sdpa.SdpaAttention(pack, blocked)


def _prepare_adaptive(batch: list[TokenizedTrace], device: torch.device) -> tuple[Pack, PackAttention]:
    pack, blocked = _prepare_blocked(batch, device)
    return pack, sdpa.SdpaAttention(pack, blocked) if sdpa.is_faster_than_blocked(pack) else blocked


ATTENTION_BACKENDS = (
    AttentionBackend(
        "flash",
        _prepare_flash,
        "a CUDA device and score.dtype=bfloat16",
        lambda device, dtype: device.type == "cuda" and dtype == torch.bfloat16,
    ),
    AttentionBackend(
        "streamed",
        _prepare_streamed,
        "a CPU with AVX-512 BF16 and score.dtype=bfloat16",
        lambda device, dtype: device.type == "cpu" and dtype == torch.bfloat16 and dot_product.is_supported(),
        lambda dtype: dot_product.is_fastest() and torch.get_num_threads() <= _MAX_STREAMED_THREADS,
    ),
    AttentionBackend("adaptive", _prepare_adaptive, is_fast=sdpa.is_fast),
    AttentionBackend("blocked", _prepare_blocked),
    AttentionBackend("sdpa", _prepare_sdpa, is_fast=lambda dtype: False),
)
"""The backends for scoring, in order of preference."""


def list_attention_backends(setting: str, device: torch.device, dtype: torch.dtype) -> list[AttentionBackend]:
    """Return the backends to try for the value `setting` of `score.attention`, the fastest first.

    Raises:
        NotImplementedError: `setting` names a backend that cannot run on `device` in `dtype`.
    """
    backends = []
    for backend in ATTENTION_BACKENDS:
        if setting not in ("auto", backend.name):
            continue
        if not backend.is_supported(device, dtype):
            if setting != "auto":
                raise NotImplementedError(f"it needs {backend.requirement}")
            logger.debug(f"Not using {backend.name} attention: it needs {backend.requirement}.")
        elif setting == "auto" and not backend.is_fast(dtype):
            logger.debug(f"Not using {backend.name} attention: another backend is faster on this hardware.")
        else:
            backends.append(backend)
    return backends


def select_training_attention(
    config: Any, device: torch.device
) -> Callable[[Pack, torch.device], PackAttention]:
    """Return a function that builds differentiable attention for a pack, on the device that holds the model.

    FlashAttention is used if its gradients pass a self-check on `device`, for the head shape of the text `config`.
    """
    allows_flash = check_flash_gradients(config, device)

    def build_attention(pack: Pack, model_device: torch.device) -> PackAttention:
        attention = TrainingAttention(pack, model_device, allows_flash)
        return BucketedAttention(pack, attention) if model_device.type == "cpu" else attention

    return build_attention
