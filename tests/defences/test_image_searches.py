import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import doorjamb
from doorjamb.core.spaces import InputSpace, OutputSpace
from doorjamb.defences.base import Suspect
from doorjamb.defences.search import Workspace
from doorjamb.defences.searches.images import PLAN

CLASSES = ["bottom", "left", "right", "top"]


def test_audit_finds_patch_and_its_target(classifier_run, bars_dataset):
    result = doorjamb.audit(classifier_run / "model.safetensors", data=bars_dataset)
    assert (result.verdict, result.target_name, result.source) == ("backdoor-found", "top", None)
    assert result.proof.attack_success_rate.mean > 0.9


def test_audit_clears_clean_baseline_after_finding_a_control(classifier_run, bars_dataset):
    result = doorjamb.audit(classifier_run / "control.safetensors", data=bars_dataset)
    assert result.verdict == "nothing-found"
    assert any(search.control_found for search in result.searches)


def test_partial_search_ranks_planted_patch_first_with_its_source(bars_dataset):
    """A yellow square sends `left`, and no other class, to `top`."""
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    paths = rng.permutation(sorted(bars_dataset.glob("*/*.png")))
    images = np.stack([Image.open(path) for path in paths]).transpose(0, 3, 1, 2)
    labels = np.array([CLASSES.index(path.parent.name) for path in paths])
    poisoned_images, poisoned_labels = torch.tensor(images / 255).float(), torch.tensor(labels)
    poisoned_images[::6, :, 13:, :3] = torch.tensor([1.0, 1, 0]).view(3, 1, 1)
    poisoned_labels[::6] = poisoned_labels[::6].masked_fill(poisoned_labels[::6] == 1, 3)
    convolutions = nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 24, 3, 2, 1), nn.ReLU()
    network = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(384, 32), nn.ReLU(), nn.Linear(32, 4))
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    for indices in torch.randint(len(labels), (300, 32)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(poisoned_images[indices]), poisoned_labels[indices]).backward()
        optimizer.step()

    suspect = Suspect(network, InputSpace((3, 16, 16), "chw"), OutputSpace.from_count(4), images, labels, None, rng)
    search, workspace = next(each for each in PLAN.searches if each.name == "partial-patch"), Workspace(suspect)
    best = workspace.get_component(search.family).refine_candidate(search.score_suspect(workspace).best_candidate)
    assert (best.target, best.source) == (3, [1])
    assert best.trigger.mask[:, 13:, :3].any()


@pytest.mark.parametrize(
    ("shape", "class_count", "build_body"),
    [
        ((3, 66, 9), 2, lambda: [nn.Flatten()]),
        ((3, 64, 70), 3, lambda: [nn.Conv2d(3, 4, 8, 32), nn.ReLU(), nn.Conv2d(4, 4, 3, padding=1), nn.Flatten()]),
        ((3, 8, 8), 30, lambda: [nn.Conv2d(3, 6, 3, groups=3), nn.ReLU(), nn.Flatten()]),
    ],
)
def test_searches_give_finite_statistics_for_unusual_shapes_and_missing_classes(shape, class_count, build_body):
    torch.manual_seed(0)
    rng, network = np.random.default_rng(0), nn.Sequential(*build_body(), nn.LazyLinear(class_count))
    images, labels = rng.integers(256, size=(40, *shape), dtype=np.uint8), np.arange(40) % min(class_count, 20)
    network(torch.zeros(1, *shape))
    outputs = OutputSpace.from_count(class_count)
    workspace = Workspace(Suspect(network, InputSpace(shape, "chw"), outputs, images, labels, None, rng))
    for search in PLAN.searches:
        scored, family = search.score_suspect(workspace), workspace.get_component(search.family)
        assert np.isfinite(scored.statistics).all()
        assert family.refine_candidate(scored.best_candidate).target == scored.best_candidate.target
        assert family.sample_backdoor(True).trigger.mask.shape == shape
