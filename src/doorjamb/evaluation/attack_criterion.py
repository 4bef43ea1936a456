"""The output that a perturbation must cause."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from doorjamb.config.perturb import PerturbSettings
from doorjamb.core.spaces import OutputSpace
from doorjamb.exceptions import InputError


def compute_log_odds(logits: Tensor, classes: Tensor) -> Tensor:
    """Return the log-odds of a class in each row of `logits` [..., classes]. Unlike a probability, it is unbounded."""
    index = classes.expand(logits.shape[:-1])[..., None]
    return logits.gather(-1, index)[..., 0] - logits.scatter(-1, index, -math.inf).logsumexp(-1)


@dataclass(frozen=True)
class AttackCriterion:
    """For each image, predict `classes` (targeted) or any other class. A `distribution` replaces both.

    Attributes
    ----------
    classes : torch.Tensor
        For each image, its target if `targeted`, or else the class that the model predicts for the original.
    targeted : bool
        Whether the model must predict `classes`.
    """

    classes: Tensor
    targeted: bool
    confidence: float | None = None
    distribution: Tensor | None = None
    tolerance: float = 0.0
    required_margins: Tensor | None = None  # in logits, for each image

    def __getitem__(self, rows: Tensor | list[int]) -> AttackCriterion:
        margins = None if self.required_margins is None else self.required_margins[rows]
        return replace(self, classes=self.classes[rows], required_margins=margins)

    def is_met(self, logits: Tensor) -> Tensor:
        """Return a mask of the rows of `logits` for which the attack has succeeded."""
        if self.distribution is not None:
            return (logits.softmax(1) - self.distribution).abs().amax(1) <= self.tolerance
        return self.compute_margin(logits) > 0

    def compute_margin(self, logits: Tensor, temperature: float = 0.0) -> Tensor:
        """Return the margin in logits, positive where the criterion is met. A `temperature` gives a smooth bound."""
        class_logits = logits.gather(1, self.classes[:, None])[:, 0]
        others = logits.scatter(1, self.classes[:, None], -math.inf)
        if not self.targeted:
            margin = others.amax(1) - class_logits
        else:
            margin = class_logits - (
                (others / temperature).logsumexp(1) * temperature if temperature else others.amax(1)
            )
        if self.confidence is not None:
            required_log_odds = math.log(self.confidence / (1 - self.confidence))
            margin = torch.minimum(margin, compute_log_odds(logits, self.classes) - required_log_odds)
        return margin if self.required_margins is None else margin - self.required_margins

    def compute_loss(self, logits: Tensor) -> Tensor:
        """Return a smooth margin loss. Its gradient has the cross-entropy's direction but does not vanish."""
        return compute_log_odds(logits, self.classes) * (-1 if self.targeted else 1)

    def compute_cost(self, logits: Tensor) -> Tensor:
        """Return half the squared distance to the target probabilities; if untargeted, of the class's from 0."""
        probabilities = logits.softmax(1)
        one_hot = functional.one_hot(self.classes, logits.shape[1])
        if self.distribution is not None:
            return (probabilities - self.distribution).square().sum(1) / 2
        return (probabilities - one_hot if self.targeted else probabilities * one_hot).square().sum(1) / 2


def build_criterion(settings: PerturbSettings, clean_logits: Tensor, outputs: OutputSpace) -> AttackCriterion:
    labels = clean_logits.argmax(1)
    if settings.distribution:
        if settings.target is not None or settings.confidence:
            raise InputError("perturb.distribution replaces target and confidence: give one or the other.")
        distribution = _build_distribution(settings.distribution, outputs).to(clean_logits.device)
        classes = distribution.argmax().expand(len(labels))
        criterion = AttackCriterion(classes, True, distribution=distribution, tolerance=settings.tolerance)
    elif settings.target is None:
        if settings.confidence:
            raise InputError("perturb.confidence is the target's probability, so it needs perturb.target.")
        return AttackCriterion(labels, False)
    elif settings.target == "random":
        offsets = torch.randint(1, len(outputs), labels.shape).to(labels)
        criterion = AttackCriterion((labels + offsets) % len(outputs), True, settings.confidence)
    else:
        classes = torch.full_like(labels, outputs.resolve_index(settings.target, "perturb.target"))
        criterion = AttackCriterion(classes, True, settings.confidence)
    if criterion.is_met(clean_logits).all():
        name = outputs.names[criterion.classes[0]]
        raise InputError(f"perturb.target: the model already predicts {name!r} for every image.")
    return criterion


def _build_distribution(probabilities_by_name: dict[str, float], outputs: OutputSpace) -> Tensor:
    """Divide the remaining probability evenly among the classes that are not named."""
    probabilities = {
        outputs.resolve_index(name, "perturb.distribution"): value for name, value in probabilities_by_name.items()
    }
    remainder, unnamed_count = 1 - sum(probabilities.values()), len(outputs) - len(probabilities)
    if remainder < -1e-3 or (remainder > 1e-3 and not unnamed_count):
        raise InputError(f"perturb.distribution: the probabilities sum to {1 - remainder:g}; expected 1.")
    default = max(0, remainder) / max(1, unnamed_count)
    return torch.tensor([probabilities.get(index, default) for index in range(len(outputs))])
