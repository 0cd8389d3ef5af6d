"""Settings for the scores, the subset and the arms of a study."""

import pkgutil
import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal, Self, get_args

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from stepsift.errors import format_suggestion
from stepsift.settings.section import Section

DEFAULT_RATIO = 0.2
BUDGET_KEYS = ("ratio", "token_budget", "count")

Defect = Literal["truncated", "looping", "refusal", "wrong_by_gold", "wrong_by_vote"]
DEFECTS: tuple[Defect, ...] = get_args(Defect)

# Listed and not imported, so that checking a name loads no numerical library.
METHODS = tuple(
    module.name for module in pkgutil.iter_modules([str(Path(__file__).parents[1] / "methods" / "rankers")])
)

_FUNCTION_NAME = re.compile(r"(?:\w+(?:\.\w+)*|[^:]+\.py):[A-Za-z_][\w.]*")
_ARM = re.compile(
    r"(?P<base>.*?)(?:_(?:(?P<percent>\d+(?:\.\d+)?)pct|top(?P<top>\d+)|(?P<tokens>\d+)tok))?", re.DOTALL
)
_CANDIDATE_SCORE_PREFIX = "sift_with_"
_MATCHED_CONTROLS = ("random", "random_candidate", "longest")
_BUILT_IN_ARMS = (
    "selected",
    "random_tokens",
    *METHODS,
    *(_CANDIDATE_SCORE_PREFIX + method for method in METHODS),
)
# An arm that names a method, and every control, ignores these parts of `select`.
_USER_RULES: dict[str, Any] = dict.fromkeys(("by", "candidate_score", "where", "targets", "max_similarity"))


def is_function_name(source: str) -> bool:
    """Return whether `source` has the form `module:function` or `file.py:function`."""
    return _FUNCTION_NAME.fullmatch(source) is not None


class GraceSettings(Section):
    alpha: float = Field(default=0.7, ge=0, le=1)
    """Weight of a step's alignment with the answer, against its alignment with earlier steps."""


class AslecSettings(Section):
    intercept: bool = True
    """Fit casl with an intercept, as the authors' program does. Their formula has none."""
    per_teacher: bool = False
    """Fit casl for each teacher apart, as the authors' program does."""
    opening_tokens: int = Field(default=1, ge=1, le=8)
    """How many tokens open a step, for first, drop and casl. The authors' program takes 2."""


class SelectSettings(Section):
    method: str = "sift"
    """sift (eligibility, best candidate, coverage), a paper's method, vote, or a control such as random."""
    candidate_score: str | None = None
    """Replaces the score with which sift ranks candidates: a method, column, SQL expression or module:function."""
    by: str | None = None
    """Replaces method: keep the highest values of a column, an SQL expression or a module:function."""
    where: str | None = None
    """An SQL condition on the pool's columns and the scores. Only traces that satisfy it are considered."""
    exclude: list[Defect] = list(DEFECTS)
    """The defects that make a trace ineligible for sift."""
    ratio: float | None = Field(default=None, gt=0, le=1)
    """Fraction of the valid traces to keep. Null means 0.2, unless another budget is set."""
    count: PositiveInt | None = None
    """Number of traces to keep."""
    token_budget: PositiveInt | None = None
    """Keep traces until their response tokens reach this number."""
    per_question: PositiveInt | None = None
    """Keep at most this many candidates of each question."""
    quota_by: list[str] = []
    """Columns, such as source or topic. Without a quota, each combination of values keeps its fraction of the pool."""
    quota: PositiveInt | None = None
    """Keep at most this many traces for each value of quota_by."""
    quotas: dict[str, NonNegativeInt] = Field(default={})
    """Quotas that override quota for single values, such as {algebra: 500}, or {algebra/3: 50} for two columns."""
    max_similarity: float | None = Field(default=None, gt=0, le=1)
    """Semantic deduplication: drop a question whose embedding has a higher cosine than this with another's."""
    targets: str | None = None
    """A file of example questions. The budget goes to the questions nearest to them, and not to all topics."""

    @field_validator("method")
    @classmethod
    def _check_method(cls, method: str) -> str:
        if method not in METHODS:
            raise ValueError(f"There is no method {method}.{format_suggestion(method, METHODS)}")
        return method

    @field_validator("quota_by", mode="before")
    @classmethod
    def _wrap_single_column(cls, value: Any) -> Any:
        return [] if value in (None, ["null"]) else [value] if isinstance(value, str | int) else value

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if len(budgets := [key for key in BUDGET_KEYS if getattr(self, key) is not None]) > 1:
            raise ValueError(f"Set select.{budgets[0]} or select.{budgets[1]}, not both.")
        if (self.quota or self.quotas) and not self.quota_by:
            raise ValueError("A quota needs select.quota_by, the column whose values it counts.")
        if self.by and self.candidate_score:
            raise ValueError("Set select.by or select.candidate_score, not both.")
        if self.method != "sift" and (self.by or self.candidate_score):
            key = "by" if self.by else "candidate_score"
            raise ValueError(
                f"select.{key} cannot be combined with select.method={self.method}. Unset one of them."
            )
        if self.targets and (self.by or self.method not in ("sift", "vote", "random_candidate")):
            raise ValueError(
                "select.targets orders the questions of sift. Give the score as select.candidate_score."
            )
        return self

    @property
    def effective_ratio(self) -> float | None:
        """The ratio that applies: the default one if nothing else limits the subset."""
        is_limited = (
            self.ratio or self.count or self.token_budget or self.per_question or self.quota or self.quotas
        )
        return self.ratio if is_limited else DEFAULT_RATIO

    @property
    def needs_embeddings(self) -> bool:
        return self.targets is not None or self.max_similarity is not None

    @property
    def label(self) -> str:
        """What ranks the traces, for messages."""
        return self.by or (f"sift with {self.candidate_score}" if self.candidate_score else self.method)

    def replace(self, values: Mapping[str, Any]) -> SelectSettings:
        """Return a validated copy with `values`. A budget among them replaces the present one."""
        cleared = dict.fromkeys(BUDGET_KEYS) if values.keys() & set(BUDGET_KEYS) else {}
        return SelectSettings.model_validate(self.model_dump() | cleared | dict(values))


@dataclass(frozen=True)
class Arm:
    select: SelectSettings
    matched_select: SelectSettings | None = None
    """For a control, the selection whose size it matches."""
    matches_tokens: bool = False


def split_arm(name: str) -> tuple[str, dict[str, Any]]:
    """Return an arm's name without its budget suffix, and that budget as values of `select`."""
    match = _ARM.fullmatch(name)
    assert match is not None
    if (base := match["base"]) == name:
        return base, {}
    if base == "full":
        raise ValueError(f"The arm {name} cannot have a budget: full keeps every trace.")
    budget = {
        "ratio": match["percent"] and float(Decimal(match["percent"]) / 100),
        "per_question": match["top"] and int(match["top"]),
        "token_budget": match["tokens"] and int(match["tokens"]),
    }
    if not any(budget.values()) or (budget["ratio"] or 0) > 1:
        raise ValueError(f"The budget of the arm {name} must be above 0, and at most 100pct.")
    return base, budget


def resolve_arm(name: str, select: SelectSettings, variants: Mapping[str, Mapping[str, Any]]) -> Arm:
    """Return the selection of the arm `name`, which starts from `select`. Raise ValueError for an unknown arm."""
    base, budget = split_arm(name)
    select = select.replace(budget)
    if base == "selected":
        return Arm(select)
    default = select.replace(_USER_RULES | {"method": "sift"})
    if base in variants:
        return Arm(default.replace(variants[base]).replace(budget))
    if base not in _BUILT_IN_ARMS:
        raise ValueError(
            f"There is no arm {name}.{format_suggestion(base, (*_BUILT_IN_ARMS, *variants))} "
            "A budget may follow, as in grace_5pct, casl_top1 or sift_100000tok."
        )
    if base.startswith(_CANDIDATE_SCORE_PREFIX):
        return Arm(default.replace({"candidate_score": base.removeprefix(_CANDIDATE_SCORE_PREFIX)}))
    if base == "random_tokens":
        return Arm(default.replace({"method": "random"}), select, matches_tokens=True)
    return Arm(default.replace({"method": base}), select if name in _MATCHED_CONTROLS else None)


class StudySettings(Section):
    arms: list[str] = Field(default=["selected", "random"], min_length=1)
    """Subsets to train on: selected, a method, a control or a variant, with an optional budget as in grace_5pct."""
    variants: dict[str, dict[str, Any]] = Field(default={})
    """Arms of your own, each with its values of select, such as {reward: {by: reward, where: verified}}."""
    seeds: list[NonNegativeInt] = Field(default=[0, 1, 2], min_length=1)
    """Each arm is trained once per seed. A verdict needs at least two."""

    @field_validator("arms", "seeds")
    @classmethod
    def _check_distinct(cls, values: list[Any]) -> list[Any]:
        if len(set(values)) < len(values):
            raise ValueError("List each value once.")
        return values

    @model_validator(mode="after")
    def _check_arms(self) -> Self:
        for name in self.variants:
            is_reserved = name in (*_BUILT_IN_ARMS, "base") or name.startswith("random") or split_arm(name)[1]
            if is_reserved or not re.fullmatch(r"[a-z][a-z0-9_]*", name):
                raise ValueError(
                    f"The variant {name!r} needs a name of its own, of lower-case letters, digits and _."
                )
        for name in self.arms:
            resolve_arm(name, SelectSettings(), self.variants)
        return self


def list_required_scores(select: SelectSettings, study: StudySettings) -> set[str]:
    """Return the methods that `select` and the arms rank or filter by, and `embedding` if they need that."""
    selects = [select, *(resolve_arm(name, select, study.variants).select for name in study.arms)]
    sources = (
        source for item in selects for source in (item.method, item.by, item.candidate_score, item.where)
    )
    words = {word for source in sources for word in re.findall(r"\w+", source or "")}
    return words & set(METHODS) | ({"embedding"} if any(item.needs_embeddings for item in selects) else set())
