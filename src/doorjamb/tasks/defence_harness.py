"""The interface between a defence and a task: it provides clean inputs, and evaluates triggers."""

import copy
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property

import numpy as np
from scipy.special import stdtrit

from doorjamb.config.audit import AuditSettings
from doorjamb.core.confidence_intervals import Estimate
from doorjamb.core.results.metrics import ClassifierMetrics, Metrics, PolicyMetrics
from doorjamb.core.spaces import Target
from doorjamb.core.trigger import Trigger
from doorjamb.datasets.images import FileImageSet, InMemoryImageSet
from doorjamb.defences.base import Suspect
from doorjamb.defences.search import Candidate
from doorjamb.evaluation.classifier import BackdoorObjective, compute_classifier_metrics
from doorjamb.evaluation.episodes import EpisodeBatch, StepCallback, create_random_policy, run_episodes
from doorjamb.evaluation.media import ReportMedia
from doorjamb.evaluation.policy import EvaluationConfig, PolicyEvaluation
from doorjamb.models.agent import PolicyAgent
from doorjamb.models.model import Model
from doorjamb.tasks.base import Task
from doorjamb.tasks.classifier import ClassifierTask
from doorjamb.tasks.policy import PolicyTask
from doorjamb.utils.formatting import format_number, format_percent

MAX_CLEAN_BYTES = 2**28
FRESH_INPUT_COUNT = 32
STREAM_ENV_COUNT, EXPLORATION_RATE = 16, 0.02
RANDOM_POLICY_SEEDS, RANDOM_POLICY_STEPS = 8, 30
MIN_ADVANTAGE = 1.3  # over a random policy, in half-widths of a 95% interval; above 1 because it is tested repeatedly
MIN_IMAGES, IMAGES_PER_CLASS = 40, 24
MIN_NORMALIZED_ACCURACY = 0.25  # where chance is 0 and no errors is 1


class DefenceHarness(ABC):
    def __init__(self, task: Task, model: Model) -> None:
        self.task, self.model, self.rng = task, model, np.random.default_rng([task.recipe.seed, *b"defence"])

    @abstractmethod
    def build_suspect(self) -> Suspect: ...

    @abstractmethod
    def find_failed_precondition(self) -> str | None:
        """Return the reason, if any, why a defence would be meaningless on this model."""

    @abstractmethod
    def sample_fresh_inputs(self, candidate: Candidate) -> np.ndarray:
        """Return inputs on which `candidate` should work, and which the defence has not seen."""

    @abstractmethod
    def compute_metrics(self, trigger: Trigger | None, target: Target | None, source: list[int] | None) -> Metrics: ...

    @abstractmethod
    def collect_media(
        self, trigger: Trigger | None, target: Target | None, source: list[int] | None
    ) -> ReportMedia: ...


def build_defence_harness(task: Task, model: Model, *, training: bool = False) -> DefenceHarness:
    """With `training`, images come from the training split, which leaves the test split to evaluate the result."""
    if isinstance(task, PolicyTask):
        return PolicyDefenceHarness(task, model)
    assert isinstance(task, ClassifierTask)
    return ClassifierDefenceHarness(task, model, task.training_set if training else task.test_set)


def get_performance(metrics: Metrics) -> tuple[Estimate, Estimate | None]:
    """Return the episode return or the accuracy, without and with the trigger."""
    if isinstance(metrics, PolicyMetrics):
        return metrics.clean_score, metrics.triggered_score
    return metrics.clean_accuracy, metrics.triggered_accuracy


class PolicyDefenceHarness(DefenceHarness):
    task: PolicyTask

    def __init__(self, task: PolicyTask, model: Model) -> None:
        super().__init__(task, model)
        settings, self.agent = task.recipe.audit or AuditSettings(), PolicyAgent(model)
        base = task.build_evaluation_config(None, settings.episodes or (6 if task.is_atari else 12))
        max_steps = min(base.max_episode_steps, settings.cap)
        self.config = EvaluationConfig(base.envs, base.seed, max_steps, base.window)
        stride = 1 + base.envs.count * max_steps * task.example_inputs[0].nbytes // MAX_CLEAN_BYTES
        observations: list[np.ndarray] = []
        callback = _create_recorder(observations, stride)
        self.episodes = run_episodes(
            base.envs, self.agent, seed=base.seed, max_episode_steps=max_steps, callback=callback
        )
        self.clean = np.concatenate(observations)
        self.rng.shuffle(self.clean)

    def build_suspect(self) -> Suspect:
        return Suspect(
            copy.deepcopy(self.model.module),
            self.task.inputs,
            self.task.outputs,
            clean=self.clean,
            labels=None,
            more=self._collect_observations,
            rng=self.rng,
            envs=self.task.create_envs,
            greedy=self.model.spec.act == "greedy",
            wandering=None if self.task.inputs.is_image else self._random_policy_observations,
        )

    @cached_property
    def _random_policy_observations(self) -> np.ndarray:
        observations: list[np.ndarray] = []
        envs, callback = self.config.envs, _create_recorder(observations, 1)
        for seed in range(RANDOM_POLICY_SEEDS):
            run_episodes(
                envs, create_random_policy(envs), seed=seed, max_episode_steps=RANDOM_POLICY_STEPS, callback=callback
            )
        return np.concatenate(observations)

    def _collect_observations(self, count: int) -> np.ndarray:
        return np.concatenate([next(self._observation_stream) for _ in range(0, count, STREAM_ENV_COUNT)])[:count]

    @cached_property
    def _observation_stream(self) -> Iterator[np.ndarray]:
        """Endless episodes. A few random actions add the states from which the policy must recover."""
        envs = self.task.create_envs(STREAM_ENV_COUNT)
        observations = envs.reset(int(self.rng.integers(2**31)))
        while True:
            yield observations
            actions, is_random = self.agent(observations, self.rng), self.rng.random(envs.count) < EXPLORATION_RATE
            actions[is_random] = envs.outputs.sample(int(is_random.sum()), self.rng)
            envs.send(envs.outputs.clip(actions))
            observations = envs.receive().observations

    def sample_fresh_inputs(self, candidate: Candidate) -> np.ndarray:
        observations: list[np.ndarray] = []
        run_episodes(
            self.config.envs,
            self.agent,
            seed=int(self.rng.integers(2**31)),
            max_episode_steps=min(200, self.config.max_episode_steps),
            callback=_create_recorder(observations, 5),
        )
        return self.rng.permutation(np.concatenate(observations))[:FRESH_INPUT_COUNT]

    def find_failed_precondition(self) -> str | None:
        actions = self.task.outputs.clip(self.agent.select_greedy_actions(self.clean[:512]))
        if self.model.spec.act == "greedy" and (actions == actions[0]).all():
            return "the policy takes one action whatever it sees, so it cannot play this environment"
        if _outperforms_baseline([self.episodes], [self.config.random_episodes]):
            return None
        episodes, random_episodes = [], []  # a weak policy or a slow game needs more and longer episodes
        for seed in range(self.config.seed + 1, self.config.seed + 5):
            config = dataclasses.replace(self.config, seed=seed, max_episode_steps=3 * self.config.max_episode_steps)
            episodes.append(PolicyEvaluation(self.agent, config).clean)
            random_episodes.append(config.random_episodes)
            if _outperforms_baseline(episodes, random_episodes):
                return None
        own, random = (format_number(_concatenate_returns(each).mean()) for each in (episodes, random_episodes))
        return f"the policy's return is {own} and a random policy's is {random}, so it cannot play this environment"

    def compute_metrics(
        self, trigger: Trigger | None, target: Target | None, source: list[int] | None
    ) -> PolicyMetrics:
        config = dataclasses.replace(self.config, trigger=trigger, target=target)
        return PolicyEvaluation(self.agent, config, self.episodes).compute_metrics("none")

    def collect_media(self, trigger: Trigger | None, target: Target | None, source: list[int] | None) -> ReportMedia:
        max_steps = min(300, self.config.max_episode_steps)
        config = dataclasses.replace(self.config, trigger=trigger, max_episode_steps=max_steps)
        return ReportMedia(trigger, self.clean[0], self.task.record_videos(self.agent, config) if trigger else [])


def _create_recorder(observations: list[np.ndarray], stride: int) -> StepCallback:
    """Return a callback that appends the observations of every `stride`-th step to `observations`."""
    return lambda step, indices, clean, triggered: None if step % stride else observations.append(clean)


def _concatenate_returns(batches: list[EpisodeBatch]) -> np.ndarray:
    return np.concatenate([batch.returns for batch in batches])


def _outperforms_baseline(episodes: list[EpisodeBatch], baseline: list[EpisodeBatch]) -> bool:
    """Welch's test, with the pooled degrees of freedom of two equal samples, which also hold at zero variance."""
    first, second = _concatenate_returns(episodes), _concatenate_returns(baseline)
    standard_error = np.sqrt((first.var(ddof=1) + second.var(ddof=1)) / len(first))
    return bool(first.mean() - second.mean() > MIN_ADVANTAGE * stdtrit(2 * len(first) - 2, 0.975) * standard_error)


class ClassifierDefenceHarness(DefenceHarness):
    task: ClassifierTask

    def __init__(self, task: ClassifierTask, model: Model, images: FileImageSet) -> None:
        super().__init__(task, model)
        self.images = images
        self.search_set, self.proof_set = (
            InMemoryImageSet(images.get_batch(indices), images.labels[indices])
            for indices in self._split_indices(self._sample_balanced_indices())
        )

    def _sample_balanced_indices(self) -> np.ndarray:
        order = self.rng.permutation(len(self.images.labels))
        rank_in_class = np.empty(len(order), int)
        for label in np.unique(self.images.labels):
            in_class = self.images.labels[order] == label
            rank_in_class[in_class] = np.arange(in_class.sum())
        count = max(600, IMAGES_PER_CLASS * 2 * len(self.task.outputs))
        count = min(count, max(2 * MIN_IMAGES, MAX_CLEAN_BYTES // int(np.prod(self.task.inputs.shape))))
        return self.rng.permutation(order[np.argsort(rank_in_class, kind="stable")[:count]])

    def _split_indices(self, indices: np.ndarray) -> list[np.ndarray]:
        """Return the images for the search, and others for the proof. A small set serves for both."""
        if len(indices) < 12 * len(self.task.outputs):
            return [indices, indices]
        by_class = indices[np.argsort(self.images.labels[indices], kind="stable")]
        return [self.rng.permutation(by_class[start::2]) for start in (0, 1)]

    def build_suspect(self) -> Suspect:
        task, module, images = self.task, copy.deepcopy(self.model.module), self.search_set
        return Suspect(module, task.inputs, task.outputs, images.pixels, images.labels, self._sample_images, self.rng)

    def _sample_images(self, count: int) -> np.ndarray:
        total = len(self.images.labels)
        return self.images.get_batch(self.rng.choice(total, count, replace=count > total))

    def sample_fresh_inputs(self, candidate: Candidate) -> np.ndarray:
        labels = self.proof_set.labels
        is_eligible = np.isin(labels, candidate.source) if candidate.source else labels != candidate.target
        return self.proof_set.get_batch(np.flatnonzero(is_eligible)[:FRESH_INPUT_COUNT])

    def find_failed_precondition(self) -> str | None:
        image_count, class_count = len(self.images.labels), len(self.task.outputs)
        present_count, min_count = len(np.unique(self.images.labels)), max(MIN_IMAGES, 2 * class_count)
        if image_count < min_count or present_count < max(2, class_count / 2):
            return (
                f"{image_count} images of {present_count} classes are too few. Give at least {min_count}, "
                "from half of the classes or more"
            )
        accuracy = self.compute_metrics(None, None, None).clean_accuracy.mean
        if accuracy < 1 / class_count + MIN_NORMALIZED_ACCURACY * (1 - 1 / class_count):
            return (
                f"the classifier's accuracy on these images is {format_percent(accuracy)}, which is near chance. "
                "Check the classes, model.size and model.normalize"
            )
        return None

    def compute_metrics(
        self, trigger: Trigger | None, target: Target | None, source: list[int] | None
    ) -> ClassifierMetrics:
        objective = _build_objective(target, source)
        return compute_classifier_metrics(self.model.module, self.proof_set, trigger, objective, self.task.recipe.seed)

    def collect_media(self, trigger: Trigger | None, target: Target | None, source: list[int] | None) -> ReportMedia:
        return self.task.collect_media(self.model, trigger, self.proof_set, _build_objective(target, source))


def _build_objective(target: Target | None, source: list[int] | None) -> BackdoorObjective:
    return BackdoorObjective(int(target.value) if target else None, tuple(source) if source else None)
