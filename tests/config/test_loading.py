import tomllib
from pathlib import Path

import pytest

import doorjamb
from doorjamb.config.loading import read_recipe, resolve_recipe


@pytest.mark.parametrize("name", doorjamb.recipes())
def test_bundled_recipe_is_valid_and_printed_verbatim(run_cli, name):
    assert resolve_recipe(tomllib.loads(run_cli("recipes", name)[1])) == resolve_recipe(read_recipe(name)[1])
    assert name in run_cli("recipes")[1]


def test_recipe_with_bom_crlf_and_mixed_case_gives_same_model():
    text = 'control = "none"\r\n\r\n[task]\r\nenv = "cartpole-V1"\r\n[learner]\r\nname = "PPO"\r\nsteps = 1e2\r\n'
    Path("mes données.toml").write_text(text, "utf-8-sig", newline="")
    overrides = {"measure.episodes": 2, "measure.cap": 5}
    expected = doorjamb.run({"task": {"env": "CartPole-v1"}, "learner": {"steps": 100}}, set=overrides)
    assert doorjamb.run("mes données.toml", out="à moi", set=overrides).model_sha256 == expected.model_sha256


def test_syntax_error_shows_invisible_character():
    Path("recipe.toml").write_text("seed =\xa01", "utf-8")
    with pytest.raises(doorjamb.InputError, match=r"line 1, column 7\); found '\\xa0'"):
        read_recipe("recipe.toml")


def test_in_memory_argument_removes_its_key():
    recipe = resolve_recipe({"attack": {"name": "badrl", "rate": 0.1}}, None, {"attack.name": doorjamb.Attack})
    assert (recipe.attack.name, recipe.attack.rate) == (None, 0.1)


def test_validation_error_redacts_credentials():
    with pytest.raises(doorjamb.InputError, match=r"task\.kwargs: .*api_key=<redacted>"):
        resolve_recipe({}, ["task.kwargs=api_key=KEY-ONE"])
