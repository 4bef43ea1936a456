"""The validation of a recipe that needs no PyTorch, so that the command line reports most errors immediately.

The command repeats these checks, along with those that need a model or the data.
"""

from contextlib import closing

from doorjamb import bundled
from doorjamb.attacks.registry import build_poisoner
from doorjamb.commands.context import open_command
from doorjamb.config.loading import PATH_KEYS, get_dotted
from doorjamb.config.recipe import Recipe
from doorjamb.config.trigger import TriggerSettings
from doorjamb.core.trigger import build_trigger
from doorjamb.datasets.indexing import resolve_data_directory
from doorjamb.envs.factory import EnvFactory
from doorjamb.training.hyperparameters import ActorCriticConfig, SupervisedConfig, build_actor_critic_config
from doorjamb.training.sb3.config import Sb3Config
from doorjamb.utils.user_code import find_imported_files, parse_code_path


def run_preflight_checks(recipe: Recipe) -> None:
    """Raise `InputError` for an invalid recipe. User code is parsed but not executed."""
    tables, fine_tuning = recipe.model_dump(), bool(recipe.learner.init or recipe.pretrain)
    code_paths = [path for key in PATH_KEYS if (path := parse_code_path(get_dotted(tables, key)))]
    with open_command(recipe, verbose=False, uses_torch=False):
        for path in code_paths:
            find_imported_files(path)
        if recipe.task.data:
            resolve_data_directory(recipe.task.data)
            SupervisedConfig.from_settings(recipe.learner, fine_tuning=fine_tuning)
        elif recipe.task.env and not code_paths and not _may_wrap_env(recipe):  # code may register an environment
            _validate_policy_recipe(recipe, fine_tuning)


def _may_wrap_env(recipe: Recipe) -> bool:
    """An RL Zoo agent, or a model that was fine-tuned from one, has wrappers that change the observation space."""
    return recipe.learner.init not in (None, *bundled.MODELS)


def _validate_policy_recipe(recipe: Recipe, fine_tuning: bool) -> None:
    config: ActorCriticConfig | Sb3Config
    with closing(EnvFactory(recipe.task)(1)) as envs:
        if recipe.learner.uses_sb3:
            config = Sb3Config.from_settings(recipe.learner, fine_tuning=fine_tuning)
        else:
            config = build_actor_critic_config(
                recipe.learner, envs.inputs, envs.outputs, fine_tuning=fine_tuning, is_atari=envs.is_atari
            )
    if recipe.attack:
        trigger = build_trigger(recipe.trigger or TriggerSettings(), envs.inputs, recipe.seed)
        build_poisoner(recipe.attack, trigger, envs.outputs, envs=config.envs, steps=config.steps, seed=recipe.seed)
