import pytest

from stepsift.errors import StepsiftError
from stepsift.settings import Settings
from stepsift.settings.file import (
    iterate_fields,
    load_settings,
    override_settings,
    parse_assignments,
    save_settings,
)


def apply_assignments(*assignments):
    return override_settings(Settings(), parse_assignments(assignments))


def test_every_setting_has_a_one_line_comment():
    assert [
        key for key, field in iterate_fields() if not field.description or "\n" in field.description
    ] == []


@pytest.mark.parametrize("text", ["007", "a: b # c", "yes", '数据 "x"', "😀"])
def test_text_stays_text_through_the_option_and_the_file(text, tmp_path):
    save_settings(apply_assignments(f"pool.gold={text}"), tmp_path / "params.yaml")
    assert load_settings(tmp_path / "params.yaml").pool.gold == text


@pytest.mark.parametrize(
    ("assignment", "paths"),
    [
        ("a.jsonl", ["a.jsonl"]),
        ("*.jsonl, b/*", ["*.jsonl", "b/*"]),
        ("[a, 'b,c']", ["a", "b,c"]),
        ("007", ["007"]),
    ],
)
def test_list_assignments_are_parsed(assignment, paths):
    assert apply_assignments(f"pool.paths={assignment}").pool.paths == paths


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_exponent_is_a_number_in_any_encoding(encoding, tmp_path):
    (tmp_path / "params.yaml").write_text("sft:\r\n  learning_rate: 2e-5\r\nselect:\r\n", encoding=encoding)
    assert load_settings(tmp_path / "params.yaml").sft.learning_rate == 0.00002


def test_a_new_budget_replaces_the_old_one():
    settings = override_settings(apply_assignments("select.ratio=0.1"), {"select.token_budget": 50})
    assert (settings.select.ratio, settings.select.token_budget) == (None, 50)


def test_a_new_ranking_replaces_the_old_one():
    settings = override_settings(apply_assignments("select.method=grace"), {"select.by": "reward"})
    assert (settings.select.method, settings.select.by) == ("sift", "reward")
    assert override_settings(settings, {"select.method": "casl"}).select.by is None


def test_a_nested_map_is_parsed():
    settings = apply_assignments("study.variants={mine: {by: reward}}")
    assert settings.study.variants == {"mine": {"by": "reward"}}


@pytest.mark.parametrize(
    ("assignment", "message"),
    [("alpha=1", "grace.alpha"), ("seed", "KEY=VALUE"), ("select.method=local_lp", "score.local_lp=true")],
)
def test_invalid_assignments_are_refused(assignment, message):
    with pytest.raises(StepsiftError, match=message):
        apply_assignments(assignment)


COMMENTED_FILE = """\
# Owned by the data team.
seed: 3  # Never change this.
select:  # Reviewed weekly.
    # ratio: 0.5
    ratio: 0.3 # The budget.
pool:
  gold: "answer # 1"
  paths:
    # The first batch.
    - a.jsonl  # From the vendor.
    - b.jsonl
# The end.
"""


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_saving_keeps_every_comment_with_its_key(encoding, newline, tmp_path):
    path = tmp_path / "params.yaml"
    path.write_text(COMMENTED_FILE, encoding=encoding, newline=newline)
    settings = override_settings(load_settings(path), {"select.ratio": 0.1, "pool.paths": ["c.jsonl"]})
    save_settings(settings, path)
    text = path.read_text(encoding="utf-8")
    assert load_settings(path) == settings
    assert text.startswith("# Owned by the data team.\nseed: 3  # Never change this.\n")
    assert text.endswith("# The end.\n")
    assert "select:  # Reviewed weekly.\n" in text
    assert "    # ratio: 0.5\n  ratio: 0.1  # The budget.\n" in text
    assert (text.count("# The first batch."), text.count("# From the vendor."), text.count("# 1")) == (
        1,
        1,
        1,
    )

    save_settings(override_settings(settings, {"seed": 4}), path)
    assert path.read_text(encoding="utf-8") == text.replace("seed: 3", "seed: 4", 1)


def test_saving_keeps_a_link_and_the_file_mode_and_skips_an_unchanged_file(tmp_path):
    target, link = tmp_path / "shared.yaml", tmp_path / "params.yaml"
    save_settings(Settings(), target)
    target.chmod(0o600)
    link.symlink_to(target)
    inode = target.stat().st_ino
    save_settings(Settings(), link)
    assert target.stat().st_ino == inode
    save_settings(apply_assignments("seed=1"), link)
    assert link.is_symlink() and load_settings(target).seed == 1 and target.stat().st_mode & 0o777 == 0o600


def test_a_syntax_error_gives_the_line_without_quoting_it(tmp_path):
    (tmp_path / "params.yaml").write_text("evaluate:\n  server_command: vllm --api-key hunter2: x\n")
    with pytest.raises(StepsiftError, match="line 2") as error:
        load_settings(tmp_path / "params.yaml")
    assert "hunter2" not in str(error.value)
