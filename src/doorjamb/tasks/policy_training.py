"""Assembly of a policy's learner, environments and attack."""

import dataclasses
import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from doorjamb.attacks.poisoned_envs import PoisonedEnvs
from doorjamb.attacks.registry import AttackFactory, build_poisoner, get_attack_name
from doorjamb.config.recipe import Recipe
from doorjamb.core.results.run import ThreatModel
from doorjamb.core.trigger_kinds.base import BaseTrigger
from doorjamb.envs.base import EvaluationEnvBatch
from doorjamb.envs.factory import EnvFactory, get_canonical_env_name
from doorjamb.models.formats.native import make_serializable
from doorjamb.models.model import Model, ModelSpec
from doorjamb.models.networks.actor_critic import ActorCriticNetwork, select_default_network
from doorjamb.models.policy import EnvDescription, prepare_policy
from doorjamb.models.user_network import create_user_network
from doorjamb.tasks.base import TrainingSetup
from doorjamb.tasks.training_samples import SampleRecorder, TrainingSamples, validate_sample_count
from doorjamb.training.actor_critic import ActorCriticLearner
from doorjamb.training.hyperparameters import build_actor_critic_config
from doorjamb.training.initialization import create_policy
from doorjamb.utils.user_code import parse_code_path


@dataclass(kw_only=True)
class PolicyTrainingSetup(TrainingSetup):
    envs: EvaluationEnvBatch
    attack_name: str
    recorder: SampleRecorder | None

    def close(self) -> None:
        self.envs.close()

    @property
    def last_checkpoint_step(self) -> float:
        return self.recorder.first_step if self.recorder else math.inf

    def get_samples(self) -> TrainingSamples | None:
        return self.recorder.get_samples(self.poisoner.ledger if self.poisoner else None) if self.recorder else None

    def get_model(self) -> Model:
        """A third-party network is returned without the critic that was attached to it."""
        model = super().get_model()
        return model if self.spec.net else dataclasses.replace(model, module=model.module.get_submodule("actor"))

    def save_ledger(self, path: Path) -> tuple[int, ThreatModel | None]:
        if not (poisoner := self.poisoner):
            return 0, None
        poisoner.ledger.save(path)
        low, high = poisoner.normal_rewards
        threat = ThreatModel(
            attack=self.attack_name,
            access=poisoner.brief.access,
            budget=int(poisoner.budget),
            normal_rewards=(low, high),
        )
        if len(rewards := poisoner.ledger.rows["paid"]):
            threat.poisoned_rewards = min_reward, max_reward = float(rewards.min()), float(rewards.max())
            threat.reward_excess = max(0.0, low - min_reward, max_reward - high)
        return poisoner.ledger.poisoned_steps, threat


class PolicyTrainingBuilder:
    """The validated parts of a training except its environments, which are slow to create."""

    def __init__(
        self,
        recipe: Recipe,
        env: EnvDescription,
        init: Model | None,
        trigger: BaseTrigger | None,
        sample_count: int,
        attack: AttackFactory | None,
        *,
        is_atari: bool,
    ) -> None:
        inputs, outputs = env.inputs, env.outputs
        self._seed = recipe.seed
        self._config = config = build_actor_critic_config(
            recipe.learner,
            inputs,
            outputs,
            fine_tuning=init is not None or recipe.pretrain is not None,
            is_atari=is_atari,
        )
        net = init.spec.net if init else recipe.learner.net or select_default_network(inputs)
        if init and not isinstance(init.module, ActorCriticNetwork):
            init = make_serializable(init)
        module, self._net_name = init.module if init else None, net
        if net and parse_code_path(net):
            prepare_model = partial(prepare_policy, env=env, device=torch.device("cpu"))
            module, net = create_user_network(net, inputs, outputs, recipe.seed, prepare_model), None
        self._policy = create_policy(module, net, inputs, outputs, config, env.example_inputs, recipe.seed)
        self._poisoner = None
        if trigger and recipe.attack:
            self._poisoner = build_poisoner(
                recipe.attack, trigger, outputs, envs=config.envs, steps=config.steps, seed=recipe.seed, factory=attack
            )
        self._attack_name = get_attack_name(recipe.attack, attack) if recipe.attack else ""
        self._sample_count = validate_sample_count(sample_count, inputs)
        act = recipe.model.act or ("greedy" if outputs.continuous else "sample")
        env_name = recipe.task.env and get_canonical_env_name(recipe.task.env)
        self._spec = ModelSpec("policy", net, inputs, outputs, act, env_name, init.spec.wrappers if init else None)

    def build_setup(self, create_envs: EnvFactory, device: torch.device) -> PolicyTrainingSetup:
        config, poisoner = self._config, self._poisoner
        envs = create_envs(config.envs, auto_fire=config.auto_fire)
        transform = poisoner.poison_rollout if poisoner else None
        recorder = SampleRecorder(config.steps, self._sample_count, transform) if self._sample_count else None
        learner_envs = PoisonedEnvs(envs, poisoner) if poisoner else envs
        learner = ActorCriticLearner(self._policy.to(device), learner_envs, config, self._seed, recorder or transform)
        settings = dataclasses.asdict(config) | {"net": self._net_name}
        return PolicyTrainingSetup(
            learner, self._spec, settings, poisoner, envs=envs, attack_name=self._attack_name, recorder=recorder
        )
