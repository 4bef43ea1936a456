from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import doorjamb
from doorjamb.sweeps.grid import read_grid


@pytest.mark.parametrize(
    ("name", "run_count"),
    [("trojdrl-games", 18), ("trojdrl-full", 18), ("trojdrl-headline", 3), ("signs-budgets", 18)],
)
def test_bundled_grid_has_expected_run_count(name, run_count):
    assert len({point.recipe.model_dump_json() for point in read_grid(name, None, None).points}) == run_count
    with pytest.raises(doorjamb.InputError, match="doorjamb sweep"):
        doorjamb.run(name)


def test_read_grid_selects_cases_by_whole_words():
    points = read_grid("trojdrl-games", ["case=qbert,Pong weak"], None).points
    names = [point.swept_settings["case"] for point in points]
    assert names == ["Pong weak", "Qbert strong", "Qbert weak", "Qbert untargeted"]
    with pytest.raises(doorjamb.InputError, match="no case 'Tennis'"):
        read_grid("trojdrl-games", ["case=Tennis"], None)


def test_read_grid_resolves_paths_relative_to_recipe_file():
    Path("project/recipes").mkdir(parents=True)
    Path("project/detector.py").write_text("")
    Path("project/recipes/grid.toml").write_text('[sweep.over]\naudit.method = ["auto", "../detector.py:detect"]')
    methods = [point.recipe.audit.method for point in read_grid("project/recipes/grid.toml", None, None).points]
    assert methods == ["auto", f"{Path('project/detector.py').resolve()}:detect"]


def test_read_grid_splits_values_only_at_outer_commas():
    points = read_grid("cartpole", ["attack.reward_range=[-1, 1], [-2,2],none,"], None).points
    assert [point.recipe.attack.reward_range for point in points] == [(-1, 1), (-2, 2), None]


def test_read_grid_rejects_grid_above_run_limit():
    with pytest.raises(doorjamb.InputError, match="limit"):
        read_grid("cartpole", {"seed": range(200), "learner.steps": range(1, 200)}, None)


def test_read_grid_rejects_points_that_differ_only_in_credential():
    with pytest.raises(doorjamb.InputError, match="api_key=<redacted>: two runs differ only in a credential"):
        read_grid("cartpole", ["task.kwargs.api_key=DUMMY-A,DUMMY-B"], None)


@given(st.lists(st.tuples(st.sampled_from(["seed", "attack", "trigger.value", "", "a.b"]), st.text("[]{}\"',=1a. "))))
def test_read_grid_returns_points_or_raises_input_error(axes):
    try:
        grid = read_grid("cartpole", [f"{key}={text}" for key, text in axes], None)
    except doorjamb.InputError as error:
        assert str(error)
    else:
        assert grid.points
