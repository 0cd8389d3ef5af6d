"""Measures how closely GRACE's one-pass proxy ranks steps like the paper's exact cosines."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch

from stepsift.artifacts import Artifacts
from stepsift.errors import StepsiftError
from stepsift.methods.grace import compute_step_scores
from stepsift.modeling.exact_gradients import compute_exact_alignments
from stepsift.modeling.loading import get_default_device, load_model
from stepsift.scoring.recheck import sample_scored_traces
from stepsift.scoring.signals import build_tokenized_traces
from stepsift.settings import Settings
from stepsift.tokenization.encoder import Encoder
from stepsift.utils.console import track_progress


def audit_proxy(
    settings: Settings, artifacts: Artifacts, model_directory: Path, sample_size: int, max_tokens: int
) -> pd.DataFrame:
    """Return the number of values and the Spearman correlation for each of `a_ans`, `a_hist` and `grace`.

    The sample has up to `sample_size` traces, each of at most `max_tokens` tokens.
    """
    spans, signals = sample_scored_traces(artifacts, sample_size, settings.seed, max_tokens)
    if not len(spans):
        advice = (
            "Raise --max-tokens." if settings.score.runs_model else "score.engine=none computes no signals."
        )
        raise StepsiftError(f"No scored trace has {max_tokens:,} tokens or fewer. {advice}")
    model = load_model(model_directory, torch.float32, get_default_device())
    encoder = Encoder(model_directory, images=artifacts.images)
    frames = []
    with track_progress("Auditing", len(spans)) as advance:
        for index, (trace, proxy) in enumerate(
            zip(build_tokenized_traces(spans), signals.to_pylist(), strict=True)
        ):
            exact = compute_exact_alignments(model, trace, encoder.image_inputs)
            for form, (a_ans, a_hist) in {"proxy": (proxy["a_ans"], proxy["a_hist"]), "exact": exact}.items():
                steps = pd.DataFrame({"a_ans": a_ans, "a_hist": a_hist})[:-1]
                frames.append(steps.assign(form=form, trace=index, step=np.arange(len(steps))))
            advance(1)
    steps = pd.concat(frames).pivot(index=["trace", "step"], columns="form").astype(float)
    if steps.empty:
        raise StepsiftError(
            "The sampled traces have no steps before their answers, so GRACE does not score them."
        )
    step_scores = compute_step_scores(steps["a_ans"], steps["a_hist"], settings.grace.alpha)
    grace = pd.DataFrame(step_scores, steps.index, steps["a_ans"].columns).groupby("trace").mean()
    pairs = {"a_ans": steps["a_ans"], "a_hist": steps["a_hist"].dropna(), "grace": grace}
    return pd.DataFrame(
        {"score": name, "values": len(pair), "spearman": pair.corr("spearman").loc["proxy", "exact"]}
        for name, pair in pairs.items()
    )
