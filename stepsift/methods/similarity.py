"""Semantic deduplication of questions, and selection towards target examples."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from stepsift.artifacts import Artifacts
from stepsift.data.benchmarks import read_benchmark
from stepsift.methods.coverage import draw_uniform
from stepsift.methods.eligibility import ELIGIBLE
from stepsift.methods.embeddings import EmbeddingReader, normalize_rows
from stepsift.methods.sketches import embed_texts
from stepsift.prompt import Prompt
from stepsift.settings import Settings
from stepsift.training.scorer import get_scorer_directory
from stepsift.utils.storage import list_parts, read_table

_CELL_SIZE = 2000
_CHUNK_SIZE = 2048
_TARGET_CHUNK_SIZE = 32
# Each target ranks this many times its equal share of the questions. The rest follow by cosine.
_TARGET_DEPTH_FACTOR = 8


class QuestionSpace:
    """The centred, unit-length embeddings of a pool's questions."""

    def __init__(self, scores: pd.DataFrame, artifacts: Artifacts) -> None:
        # Of two similar questions the earlier is kept, so those with an eligible trace come first.
        order = np.lexsort(
            (draw_uniform(scores["question_id"], 0, "similar"), scores["eligibility"] != ELIGIBLE)
        )
        questions = scores[["id", "question_id"]].iloc[order].drop_duplicates("question_id")
        self._question_index = pd.Index(questions["question_id"]).get_indexer(scores["question_id"])
        self._artifacts, self._reader = artifacts, EmbeddingReader(artifacts)
        embeddings = self._reader.read(questions["id"])
        # Hidden states share a large common component, which would put every cosine near 1.
        self._mean = embeddings.mean(axis=0)
        self._embeddings = normalize_rows(np.subtract(embeddings, self._mean, out=embeddings))

    def measure_redundancy(self) -> np.ndarray:
        """Return, for each trace, its question's highest cosine with an earlier question in the same cell."""
        embeddings = self._embeddings
        landmarks = embeddings[: max(1, len(embeddings) // _CELL_SIZE)]
        chunks = np.split(embeddings, range(_CHUNK_SIZE, len(embeddings), _CHUNK_SIZE))
        cells = np.concatenate([(chunk @ landmarks.T).argmax(axis=1) for chunk in chunks])
        redundancy = np.zeros(len(embeddings))
        for members in pd.Series(cells).groupby(cells).indices.values():
            for start in range(0, len(members), _CHUNK_SIZE):
                end = start + _CHUNK_SIZE
                cosines = embeddings[members[start:end]] @ embeddings[members[:end]].T
                redundancy[members[start:end]] = np.tril(cosines, start - 1).max(axis=1)
        return redundancy[self._question_index]

    def rank_by_targets(self, settings: Settings, targets_path: str) -> np.ndarray:
        """Return, for each trace, the turn at which its question is reached if each target takes its nearest.

        This is the order of RDS+. A fraction below 1 breaks ties by cosine.
        """
        with TemporaryDirectory() as image_directory:
            problems = read_benchmark(targets_path, Path(image_directory), settings.pool)
            targets = self._embed_prompts(
                [problem.prompt for problem in problems], settings, Path(image_directory)
            )
        targets = normalize_rows(normalize_rows(targets) - self._mean)
        question_count = len(self._embeddings)
        depth = min(question_count, _TARGET_DEPTH_FACTOR * -(-question_count // len(targets)))
        turns, max_cosines = np.full(question_count, depth), np.full(question_count, -1.0)
        for chunk in np.split(targets, range(_TARGET_CHUNK_SIZE, len(targets), _TARGET_CHUNK_SIZE)):
            for cosines in chunk @ self._embeddings.T:
                nearest = np.argpartition(-cosines, depth - 1)[:depth]
                np.minimum.at(turns, nearest[np.argsort(-cosines[nearest], kind="stable")], np.arange(depth))
                np.maximum(max_cosines, cosines, out=max_cosines)
        return (turns + (1 - max_cosines) / 4)[self._question_index]

    def _embed_prompts(self, prompts: list[Prompt], settings: Settings, image_directory: Path) -> np.ndarray:
        if not self._reader.is_from_scorer:
            return embed_texts([prompt.question for prompt in prompts])
        from stepsift.scoring.prompts import embed_prompts
        from stepsift.tokenization.responses import resolve_thinking

        responses = (read_table(part, ["response"]) for part in list_parts(self._artifacts.traces))
        chat = resolve_thinking(settings.chat, responses)
        return embed_prompts(prompts, get_scorer_directory(settings, self._artifacts), image_directory, chat)
