"""A search counts only if it finds a backdoor that was planted in a copy of the same model."""

from dataclasses import replace

import numpy as np
from torch import Tensor, nn

from doorjamb.core.spaces import OutputSpace
from doorjamb.defences.base import Suspect
from doorjamb.defences.mean_planting import plant_action_mean
from doorjamb.defences.planting import plant_backdoors
from doorjamb.defences.search import NotApplicableError, Search, Workspace

MAX_CONTROL_CLASSES = 8


def run_positive_control(suspect: Suspect, search: Search, threshold: float) -> bool:
    """Return whether `search` exceeds `threshold` on a random backdoor of its family, within its attempts."""
    if not any(parameter.is_floating_point() for parameter in suspect.module.parameters()):
        return False
    suspect = _sample_classes(suspect)
    family = search.family(Workspace(suspect))
    for _ in range(search.control_attempts):
        backdoor = family.sample_backdoor(search.targeted)
        try:
            if suspect.outputs.continuous and not suspect.inputs.is_image:
                backdoored = plant_action_mean(suspect, backdoor)
            else:
                backdoored = plant_backdoors(suspect, [backdoor])
            if search.score_suspect(Workspace(backdoored)).max_statistic > threshold:
                return True
        except NotApplicableError:  # planting can change what a search needs, such as an unused feature
            continue
    return False


class ClassSubset(nn.Module):
    def __init__(self, classifier: nn.Module, classes: list[int]) -> None:
        super().__init__()
        self.classifier, self.classes = classifier, classes

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(images)[:, self.classes]


def _sample_classes(suspect: Suspect) -> Suspect:
    """Restrict a classifier to a few random classes, because the cost of a search grows with their number."""
    if suspect.labels is None or len(present := np.unique(suspect.labels)) <= MAX_CONTROL_CLASSES:
        return suspect
    classes = np.sort(suspect.rng.choice(present, MAX_CONTROL_CLASSES, replace=False))
    is_selected = np.isin(suspect.labels, classes)
    return replace(
        suspect,
        module=ClassSubset(suspect.module, classes.tolist()),
        outputs=OutputSpace.from_count(len(classes)),
        clean=suspect.clean[is_selected],
        labels=np.searchsorted(classes, suspect.labels[is_selected]),
    )
