import pytest

from stepsift.errors import StepsiftError
from tests.methods.support import build_table, select_rows


@pytest.fixture
def scores():
    columns = {"reward": [0.1, 0.9, None, 0.5, 0.7], "verified": [True, True, True, False, None]}
    columns |= {"meta.level": [3, 1, 4, 5, 3], "judge score": [5, 4, 3, 2, 1], "topic": list("aabba")}
    return build_table(range(5), candidates=5, **columns)


@pytest.mark.parametrize(
    ("select", "expected"),
    [
        ({"by": "reward", "count": 3}, [1, 4, 3]),
        ({"by": "-reward * 2.5", "count": 9}, [0, 3, 4, 1]),
        ({"by": "judge score", "count": 1}, [0]),
        ({"by": '"judge score" - 2 * logp', "where": "topic == 'b'", "count": 1}, [2]),
        ({"by": "reward", "where": "verified and meta.level >= 3 and n_tokens < 16000", "count": 2}, [0]),
        ({"by": "reward - avg(reward) over (partition by topic)", "count": 3}, [1, 4, 3]),
        ({"method": "logp", "where": "topic in ('a')", "ratio": 0.5}, [4, 1]),
    ],
)
def test_columns_and_expressions_rank_and_filter(scores, select, expected):
    assert select_rows(scores, **select) == expected


@pytest.mark.parametrize(
    ("select", "message"),
    [
        ({"by": "rewrd"}, "Did you mean reward"),
        ({"by": "topic"}, "must give numbers"),
        ({"by": "reward +"}, "not an SQL expression"),
        ({"by": "max(reward)"}, "Cannot evaluate"),
        ({"by": "(select length(content) from read_text('pyproject.toml'))"}, "without subqueries"),
        ({"by": "__import__('os').getpid()"}, "Cannot evaluate"),
        ({"by": "1; select 2"}, "not an SQL expression"),
        ({"by": "missing_module:rank"}, "Cannot load missing_module:rank"),
        ({"where": "reward"}, "true or false"),
    ],
)
def test_mistakes_and_code_are_refused(scores, select, message):
    with pytest.raises(StepsiftError, match=message):
        select_rows(scores, **select)


def test_a_function_ranks_from_a_file_or_from_python(scores, tmp_path):
    (tmp_path / "code.py").write_text(
        "SIGN = -1\ndef rank(table):\n    return SIGN * table['reward'].sort_values()\n"
    )
    assert select_rows(scores, by=f"{tmp_path}/code.py:rank", count=2) == [0, 3]
    assert select_rows(scores, ranker=lambda table: [1, 5, 2, 4, 3], count=2) == [1, 3]
    with pytest.raises(StepsiftError, match="one number for each of the 5 traces"):
        select_rows(scores, ranker=lambda table: [1])
