"""Assembly of a Stable-Baselines3 agent, its environments and the attack on it."""

import dataclasses
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from doorjamb.attacks.poisoned_envs import PoisonedEnvs
from doorjamb.attacks.registry import AttackFactory, build_poisoner, get_attack_name
from doorjamb.config.model import ModelSettings
from doorjamb.config.recipe import Recipe
from doorjamb.core.trigger_kinds.base import BaseTrigger
from doorjamb.envs.factory import EnvFactory, get_canonical_env_name
from doorjamb.models.loading import load_model
from doorjamb.models.model import Model, ModelSpec
from doorjamb.models.policy import EnvDescription, prepare_policy
from doorjamb.tasks.policy_training import PolicyTrainingSetup
from doorjamb.tasks.training_samples import SampleRecorder, validate_sample_count
from doorjamb.training.sb3.agent import create_agent
from doorjamb.training.sb3.config import Sb3Config
from doorjamb.training.sb3.learner import Sb3Learner
from doorjamb.training.sb3.vec_env import EnvBatchVecEnv
from doorjamb.utils.files import write_atomically
from doorjamb.utils.process_state import use_global_seed

AGENT_FILE = "agent.zip"


@dataclass(kw_only=True)
class Sb3TrainingSetup(PolicyTrainingSetup):
    learner: Sb3Learner
    env: EnvDescription

    def get_model(self) -> Model:
        """Return the actor as it is read from the agent's zip."""
        with tempfile.TemporaryDirectory() as directory, use_global_seed(0):
            (path := Path(directory, AGENT_FILE)).write_bytes(self.learner.serialize_agent())
            model = load_model(path, ModelSettings(normalize="none", act=self.spec.act))
            model = dataclasses.replace(model, name="the trained model", path=None, is_untrusted=False)
            return prepare_policy(model, self.env, torch.device("cpu")).copy_with_spec(env=self.spec.env)

    def save_learner_files(self, directory: Path) -> None:
        write_atomically(directory / AGENT_FILE, self.learner.serialize_agent())


def build_sb3_setup(
    recipe: Recipe,
    config: Sb3Config,
    env: EnvDescription,
    create_envs: EnvFactory,
    device: torch.device,
    *,
    trigger: BaseTrigger | None,
    sample_count: int,
    attack: AttackFactory | None,
) -> Sb3TrainingSetup:
    """Nothing may draw from the global generators between this call and training: the agent has seeded them."""
    envs = create_envs(config.envs, auto_fire=config.auto_fire)
    vec_env = EnvBatchVecEnv(envs, config.terminal_on_life_loss)
    learner = Sb3Learner(create_agent(config, vec_env, recipe.seed, device), vec_env, config.steps, recipe.seed)
    poisoner, steps = None, learner.total_steps
    if trigger and recipe.attack:
        with use_global_seed(recipe.seed):
            poisoner = build_poisoner(
                recipe.attack, trigger, env.outputs, envs=config.envs, steps=steps, seed=recipe.seed, factory=attack
            )
        vec_env.envs = PoisonedEnvs(envs, poisoner)
    transform = poisoner.poison_rollout if poisoner and poisoner.brief.access == "rollout" else None
    sample_count = validate_sample_count(sample_count, env.inputs)
    recorder = SampleRecorder(steps, sample_count, transform) if sample_count else None
    learner.transform = recorder or transform
    setup = Sb3TrainingSetup(
        learner=learner,
        spec=ModelSpec(act=recipe.model.act, env=recipe.task.env and get_canonical_env_name(recipe.task.env)),
        settings=dataclasses.asdict(config),
        poisoner=poisoner,
        envs=envs,
        attack_name=get_attack_name(recipe.attack, attack) if recipe.attack else "",
        recorder=recorder,
        env=env,
    )
    setup.get_model()  # rejects a policy that could not be evaluated after training
    return setup
