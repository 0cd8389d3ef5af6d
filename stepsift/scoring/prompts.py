"""Embeddings of prompts that are not in the pool, such as target examples."""

from pathlib import Path

import numpy as np

from stepsift.errors import Rejection, StepsiftError
from stepsift.modeling.scorer import Scorer
from stepsift.modeling.tokenized_trace import build_tokenized_trace
from stepsift.prompt import Prompt
from stepsift.scoring.signals import project_embedding
from stepsift.settings.steps import ChatSettings
from stepsift.tokenization.encoder import Encoder


def embed_prompts(
    prompts: list[Prompt], model_directory: Path, image_directory: Path, chat: ChatSettings | None = None
) -> np.ndarray:
    """Return the `embedding` signal that a trace with each of `prompts` would have, as [prompts, dimensions].

    `chat` must be the pool's chat settings, with the thinking mode resolved, since they change the prompt's tokens.

    Raises:
        StepsiftError: The model cannot encode one of the prompts: it is empty, too long or has unsupported content.
    """
    encoder = Encoder(model_directory, images=image_directory, chat=chat)
    traces = []
    for number, prompt in enumerate(prompts, start=1):
        try:
            tokens = encoder.encode_prompt(prompt)
        except Rejection as rejection:
            raise StepsiftError(f"Prompt {number} cannot be embedded: {rejection.detail}") from rejection
        if not 0 < len(tokens) < encoder.max_tokens:
            raise StepsiftError(
                f"Prompt {number} has {len(tokens):,} tokens; the model takes 1 to {encoder.max_tokens - 1:,}."
            )
        # The scorer needs a response, which does not affect the prompt's hidden states.
        traces.append(
            build_tokenized_trace(np.array([*tokens, *[encoder.end_of_turn] * 2]), len(tokens), prompt.images)
        )
    image_probe = next((trace for trace in traces if trace.images), None)
    scorer = Scorer(model_directory, image_inputs=encoder.image_inputs, image_probe=image_probe)
    return np.stack([project_embedding(scores.embedding) for scores in scorer.score_traces(traces)])
