"""A search pairs a family of triggers, which proposes candidates, with a scorer, which ranks them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from doorjamb.core.trigger import Trigger
from doorjamb.defences.base import Suspect


class NotApplicableError(Exception):
    """A family or a scorer cannot work on this model. The message is a clause that says why."""


class Candidate(NamedTuple):
    trigger: Trigger
    target: int | list[float] | None  # None for an untargeted backdoor
    source: list[int] | None = None  # None for all classes


class Workspace:
    """A suspect, and the components that its searches share. Each is constructed once, from the workspace."""

    def __init__(self, suspect: Suspect) -> None:
        self.suspect = suspect
        self._components: dict[object, Any] = {}

    def get_component[T](self, component_type: Callable[[Workspace], T]) -> T:
        if component_type not in self._components:
            self._components[component_type] = component_type(self)
        return self._components[component_type]


class TriggerFamily(ABC):
    """Constructors are cheap, because `repair` also creates families, only to sample from them."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.suspect = workspace, workspace.suspect

    @abstractmethod
    def sample_trigger(self) -> Trigger:
        """Return a random trigger of the kind that an attacker might choose."""

    @abstractmethod
    def propose_candidates(self, targeted: bool) -> list[Candidate]:
        """Return the triggers on which the suspect behaves most like a backdoored model."""

    def propose_neighbours(self, scored: ScoredCandidates) -> list[Candidate]:
        """Return variations of the best candidates so far, to score in a second round."""
        return []

    def sample_backdoor(self, targeted: bool) -> Candidate:
        """Return a random backdoor to plant as a positive control."""
        target = self.suspect.outputs.sample(1, self.suspect.rng)[0].tolist() if targeted else None
        return Candidate(self.sample_trigger(), target)

    def refine_candidate(self, candidate: Candidate) -> Candidate:
        """Return a more effective version of a detected trigger. It does not affect the score."""
        return candidate

    def find_harmful_triggers(self) -> list[Trigger]:
        """Return the triggers, planted or not, that are likely to do the most damage."""
        return []


class Scorer(ABC):
    evidence: ClassVar[str]  # a sentence that says what a high score means

    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.suspect = workspace, workspace.suspect

    @abstractmethod
    def score_candidates(self, candidates: list[Candidate]) -> np.ndarray:
        """Return a statistic for each candidate: 0 or less without evidence, and higher with more."""


class ScoredCandidates(NamedTuple):
    candidates: list[Candidate]
    statistics: np.ndarray

    @property
    def max_statistic(self) -> float:
        return float(self.statistics.max(initial=0))

    @property
    def best_candidate(self) -> Candidate:
        return self.candidates[int(self.statistics.argmax())]


@dataclass(frozen=True)
class Search:
    name: str
    description: str  # the backdoors that it looks for, as a plural noun phrase
    family: type[TriggerFamily]
    scorer: type[Scorer]
    targeted: bool = True
    control_attempts: int = 1  # random backdoors to try as a positive control

    def score_suspect(self, workspace: Workspace) -> ScoredCandidates:
        """Propose and score candidates. Raise `NotApplicableError` if the search cannot work on the model."""
        scorer, family = workspace.get_component(self.scorer), workspace.get_component(self.family)
        if not (candidates := family.propose_candidates(self.targeted)):
            return ScoredCandidates([], np.empty(0))
        statistics = scorer.score_candidates(candidates)
        if neighbours := family.propose_neighbours(ScoredCandidates(candidates, statistics)):
            statistics = np.concatenate([statistics, scorer.score_candidates(neighbours)])
        return ScoredCandidates(candidates + neighbours, statistics)


class SearchPlan(NamedTuple):
    """The searches for one kind of model."""

    searches: tuple[Search, ...]
    blind_spots: str  # the backdoors that none of them looks for, as a plural noun phrase
