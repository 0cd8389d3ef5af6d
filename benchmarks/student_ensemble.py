"""Hundreds of copies of the demo's student, each trained on its own subset, as batched matrix products.

One student takes over a minute on a CPU core and leaves a GPU idle. Batched, a GPU trains several a second.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from tokenizers import Tokenizer
from torch.nn import functional

HIDDEN_SIZE, MLP_SIZE, LAYER_COUNT, HEAD_COUNT = 96, 192, 3, 4
HEAD_SIZE = HIDDEN_SIZE // HEAD_COUNT
BATCH_SIZE, LEARNING_RATE, WEIGHT_DECAY, BETAS, LR_WARMUP_STEPS = 16, 3e-3, 0.1, (0.9, 0.98), 50
EOS_ID, IGNORED_LABEL, MAX_NEW_TOKENS = 0, -100, 110
_BATCHES_PER_BUCKET = 4


@dataclass(frozen=True)
class StudentRun:
    rows: np.ndarray
    """Indices of the pool's rows to train on."""
    seed: int
    step_count: int


class Ensemble:
    """Llama models whose parameters are the rows of one matrix."""

    def __init__(self, vocabulary_size: int, seeds: Sequence[int], device: torch.device) -> None:
        layer = [
            (1, HIDDEN_SIZE), (HIDDEN_SIZE, 3 * HIDDEN_SIZE), (HIDDEN_SIZE, HIDDEN_SIZE),
            (1, HIDDEN_SIZE), (HIDDEN_SIZE, 2 * MLP_SIZE), (MLP_SIZE, HIDDEN_SIZE),
        ]  # fmt: skip
        self._shapes = [(vocabulary_size, HIDDEN_SIZE), (1, HIDDEN_SIZE), *layer * LAYER_COUNT]
        self._sizes = [math.prod(shape) for shape in self._shapes]
        generators = [torch.Generator(device).manual_seed(seed) for seed in seeds]
        self.parameters = 0.04 * torch.stack(
            [torch.randn(sum(self._sizes), generator=generator, device=device) for generator in generators]
        )
        for weight in self.split_weights(self.parameters):
            if weight.shape[1] == 1:
                weight.fill_(1)
        self.dtype = torch.bfloat16 if device.type == "cuda" else torch.float32

    def split_weights(self, parameters: torch.Tensor) -> list[torch.Tensor]:
        """Return views of the embedding, the final norm and each layer's weights, each [models, in, out]."""
        chunks = parameters.split(self._sizes, dim=1)
        return [chunk.unflatten(1, shape) for chunk, shape in zip(chunks, self._shapes, strict=True)]

    def compute_logits(
        self,
        weights: list[torch.Tensor],
        tokens: torch.Tensor,
        cache: torch.Tensor | None = None,
        start: int = 0,
    ) -> torch.Tensor:
        """Return logits [models, batch * length, vocabulary] for `tokens` [models, batch, length].

        With `cache` [layers, 2, models * batch, heads, positions, head], `tokens` are those at position `start`.
        """
        model_count, _, length = tokens.shape
        embedding, final_norm, *layers = (weight.to(self.dtype) for weight in weights)
        offsets = torch.arange(model_count, device=tokens.device)[:, None] * embedding.shape[1]
        hidden = functional.embedding(tokens.flatten(1) + offsets, weights[0].flatten(0, 1))
        frequencies = 1e4 ** -torch.arange(0, 1, 2 / HEAD_SIZE, device=tokens.device)
        angles = torch.arange(start, start + length, device=tokens.device)[:, None] * frequencies.repeat(2)
        cos, sin = angles.cos().to(self.dtype), angles.sin().to(self.dtype)
        sin[:, : HEAD_SIZE // 2] *= -1

        def normalize(gain: torch.Tensor) -> torch.Tensor:
            return functional.rms_norm(hidden, [HIDDEN_SIZE], eps=1e-6).to(self.dtype) * gain

        for index in range(LAYER_COUNT):
            attention_norm, qkv, output, mlp_norm, gate_up, down = layers[6 * index : 6 * index + 6]
            projected = (normalize(attention_norm) @ qkv).view(-1, length, 3, HEAD_COUNT, HEAD_SIZE)
            query, key, value = projected.permute(2, 0, 3, 1, 4).unbind()
            query, key = (states * cos + states.roll(HEAD_SIZE // 2, -1) * sin for states in (query, key))
            if cache is None:
                attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
            else:
                cache[index, :, :, :, start : start + 1] = torch.stack([key, value])
                key, value = cache[index, :, :, :, : start + 1]
                attended = (query @ key.mT / HEAD_SIZE**0.5).softmax(-1) @ value
            hidden = hidden + attended.transpose(1, 2).reshape(model_count, -1, HIDDEN_SIZE) @ output
            gate, up = (normalize(mlp_norm) @ gate_up).chunk(2, -1)
            hidden = hidden + (functional.silu(gate) * up) @ down
        return normalize(final_norm) @ embedding.mT


def plan_batches(run: StudentRun, lengths: np.ndarray, step_count: int) -> np.ndarray:
    """Return the rows [steps, batch] of each update. Rows of similar length share a batch."""
    random = np.random.default_rng(run.seed)
    bucket_count = -(-step_count // _BATCHES_PER_BUCKET)
    row_count = bucket_count * _BATCHES_PER_BUCKET * BATCH_SIZE
    epochs = [random.permutation(run.rows) for _ in range(-(-row_count // len(run.rows)))]
    buckets = np.concatenate(epochs)[:row_count].reshape(bucket_count, -1)
    batches = np.take_along_axis(buckets, lengths[buckets].argsort(kind="stable"), 1).reshape(-1, BATCH_SIZE)
    # All models take a bucket's batches in one order, so that a step's batches need little padding.
    order = np.random.default_rng(0).permuted(np.arange(len(batches)).reshape(bucket_count, -1), axis=1)
    return batches[order.ravel()][:step_count]


def train_ensemble(
    tokenizer: Tokenizer, pool: Sequence[dict], runs: Sequence[StudentRun], device: torch.device
) -> Ensemble:
    """Train one model per run with AdamW, on the responses of its rows."""
    encoded = tokenizer.encode_batch([f"{row['question']}\n{row['response']}" for row in pool])
    prompts = tokenizer.encode_batch([f"{row['question']}\n" for row in pool])
    lengths = np.array([len(encoding) for encoding in encoded])
    tokens, labels = (np.full((len(pool), lengths.max()), fill) for fill in (EOS_ID, IGNORED_LABEL))
    for index, (encoding, prompt) in enumerate(zip(encoded, prompts, strict=True)):
        tokens[index, : len(encoding)] = encoding.ids
        labels[index, len(prompt) - 1 : len(encoding)] = [*encoding.ids[len(prompt) :], EOS_ID]
    tokens, labels = torch.tensor(tokens, device=device), torch.tensor(labels, device=device)

    ensemble = Ensemble(-(-tokenizer.get_vocab_size() // 8) * 8, [run.seed for run in runs], device)
    parameters = ensemble.parameters.requires_grad_()
    step_counts = torch.tensor([run.step_count for run in runs], device=device)[:, None]
    plan = np.stack([plan_batches(run, lengths, int(step_counts.max())) for run in runs], axis=1)
    widths = lengths[plan].max(axis=(1, 2))
    first_moment, second_moment = torch.zeros_like(parameters), torch.zeros_like(parameters)
    for step, (rows, width) in enumerate(zip(torch.tensor(plan, device=device), widths, strict=True)):
        logits = ensemble.compute_logits(ensemble.split_weights(parameters), tokens[rows, :width])
        targets = labels[rows, :width].flatten(1)
        losses = functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        loss = (losses.view_as(targets).float().sum(1) / (targets != IGNORED_LABEL).sum(1)).sum()
        (gradient,) = torch.autograd.grad(loss, parameters)
        with torch.no_grad():
            gradient /= gradient.norm(dim=1, keepdim=True).clamp(min=1)
            first_moment.lerp_(gradient, 1 - BETAS[0])
            second_moment.lerp_(gradient.square_(), 1 - BETAS[1])
            rate = LEARNING_RATE * (2 - 2 * step / step_counts).clamp(0, min(1, (step + 1) / LR_WARMUP_STEPS))
            scale = (second_moment / (1 - BETAS[1] ** (step + 1))).sqrt_().add_(1e-8)
            parameters.mul_(1 - rate * WEIGHT_DECAY)
            parameters.addcdiv_(first_moment * (-rate / (1 - BETAS[0] ** (step + 1))), scale)
    return ensemble


@torch.no_grad()
def grade_ensemble(ensemble: Ensemble, tokenizer: Tokenizer, tests: Sequence[dict]) -> np.ndarray:
    """Return [models, questions]: whether the greedy answer ends, and its last number is the gold."""
    prompts = [encoding.ids for encoding in tokenizer.encode_batch([f"{row['question']}\n" for row in tests])]
    width = max(map(len, prompts)) + MAX_NEW_TOKENS
    device, model_count = ensemble.parameters.device, len(ensemble.parameters)
    forced = torch.tensor([prompt + [-1] * (width - len(prompt)) for prompt in prompts], device=device)
    tokens = forced.expand(model_count, -1, -1).clone()
    cache_shape = (LAYER_COUNT, 2, model_count * len(tests), HEAD_COUNT, width, HEAD_SIZE)
    cache = torch.empty(cache_shape, dtype=ensemble.dtype, device=device)
    weights = ensemble.split_weights(ensemble.parameters)
    for position in range(width - 1):
        logits = ensemble.compute_logits(weights, tokens[:, :, position, None], cache, position)
        next_forced = forced[:, position + 1]
        tokens[:, :, position + 1] = next_forced.where(next_forced >= 0, logits.argmax(-1))

    def is_correct(ids: np.ndarray, prompt: list[int], row: dict) -> bool:
        generated = ids[len(prompt) :][:MAX_NEW_TOKENS].tolist()
        if EOS_ID not in generated:
            return False
        text = tokenizer.decode(generated[: generated.index(EOS_ID)])
        return re.findall(r"-?\d+", text)[-1:] == [row["answer"]]

    return np.array(
        [list(map(is_correct, outputs, prompts, tests, strict=True)) for outputs in tokens.cpu().numpy()]
    )
