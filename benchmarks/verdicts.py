"""Simulate studies, and report how often the verdict is false for equal arms and right for unequal ones.

    python benchmarks/verdicts.py [--trials 2000] [--questions 1000]

A simulated model answers a question correctly if its skill exceeds the question's difficulty plus noise. Its
skill varies with the seed, and each arm also has questions that suit it.
"""

import argparse
from collections import Counter
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from stepsift.evaluation.statistics import compare_arms
from stepsift.reports.formatting import format_markdown_table

SEED_COUNTS = (1, 2, 3, 5)
SEED_DEVIATIONS = (0, 1, 2, 4, 6)
# Fractions of the latent variance: shared by all models, by the models of one arm, and by none.
_DIFFICULTY_VARIANCE, _ARM_VARIANCE, _NOISE_VARIANCE = 0.6, 0.05, 0.35


@dataclass(frozen=True)
class Scenario:
    """A study to simulate. Deviations and the effect are in points of accuracy."""

    seed_count: int
    arm_deviation: float
    control_deviation: float
    effect: float = 0
    question_count: int = 1000
    control_accuracy: float = 0.6


def simulate_verdicts(scenario: Scenario, trial_count: int, seed: int = 0) -> dict[str, float]:
    """Return the fractions of `trial_count` simulated studies whose verdict is `better` and `worse`."""
    generator = np.random.default_rng(seed)
    means = scenario.control_accuracy + np.array([scenario.effect / 100, 0])[:, None, None]
    deviations = np.array([scenario.arm_deviation, scenario.control_deviation])[:, None, None] / 100
    shape = (2, scenario.seed_count, scenario.question_count)
    verdicts: Counter[str] = Counter()
    for _ in range(trial_count):
        skill = ndtri(generator.normal(means, deviations, (*shape[:2], 1)).clip(0, 1))
        threshold = (
            generator.normal(0, _DIFFICULTY_VARIANCE**0.5, shape[2])
            + generator.normal(0, _ARM_VARIANCE**0.5, (2, 1, shape[2]))
            + generator.normal(0, _NOISE_VARIANCE**0.5, shape)
        )
        arm, control = skill > threshold
        verdicts[compare_arms([arm], [control]).verdict] += 1
    return {verdict: verdicts[verdict] / trial_count for verdict in ("better", "worse")}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--trials", type=int, default=2000, help="simulated studies for each cell")
    parser.add_argument("--questions", type=int, default=1000)
    arguments = parser.parse_args()

    def print_table(
        title: str, columns: list[tuple[float, float, float]], seed_counts: tuple[int, ...]
    ) -> None:
        header = [
            f"SD {arm:g}" + f" and {control:g}" * (arm != control) + f", +{effect:g}" * bool(effect)
            for arm, control, effect in columns
        ]
        rows = [["Seeds", *header]]
        for seed_count in seed_counts:
            rows.append([str(seed_count)])
            for index, (arm, control, effect) in enumerate(columns):
                scenario = Scenario(seed_count, arm, control, effect, arguments.questions)
                rates = simulate_verdicts(scenario, arguments.trials, seed=100 * seed_count + index)
                rows[-1].append(f"{rates['better'] if effect else sum(rates.values()):.1%}")
        print(f"{title}\n\n{format_markdown_table(rows)}\n")

    print_table(
        "Equal arms: verdicts of better or worse, by seed standard deviation (SD) in points",
        [*((deviation, deviation, 0) for deviation in SEED_DEVIATIONS), (2, 6, 0), (0, 6, 0)],
        SEED_COUNTS,
    )
    print_table(
        "Power: verdicts of better, by SD and true effect in points",
        [(deviation, deviation, effect) for deviation in (1, 3.5) for effect in (3, 6, 10)],
        (2, 3, 5, 6),
    )


if __name__ == "__main__":
    main()
