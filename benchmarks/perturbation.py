"""Compare perturbations with other libraries: python benchmarks/perturbation.py GTSRB [--ibau DIRECTORY] [--only PART]

doorjamb's time covers the whole call, from PNG files to PNG files and a report. The reference attacks receive tensors,
and are judged before any rounding to 8 bits.
"""

import argparse
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest.mock import MagicMock, patch

import foolbox
import numpy as np
import torch
from PIL import Image
from scipy.optimize import minimize
from timing import CallTimer

import doorjamb
from doorjamb.attacks.perturbations.lbfgs import BISECTION_STEPS, DEFAULT_STEPS, DISTANCE_WEIGHT_RANGE
from doorjamb.attacks.perturbations.registry import PERTURBATIONS
from doorjamb.core.similarity import SeparableFilter, build_window_matrix, compute_ssim_map
from doorjamb.datasets.images import FileImageSet
from doorjamb.datasets.indexing import index_dataset

STOP_CLASS, SPEED_LIMIT_60_CLASS, CLASS_COUNT = 14, 3, 43
EPSILON = 8 / 255
SSIM_WINDOW = SeparableFilter(build_window_matrix(32).float(), build_window_matrix(32).float())
IBAU_MODEL = f"{Path(__file__).with_name('third_party.py')}:build_ibau_classifier"


def compute_ssim_distance(first, second):
    return 1 - compute_ssim_map(first, second, SSIM_WINDOW).mean((1, 2, 3))


def run_perturb_command(model, images, method, **options):
    """Return the result, the saved images, the seconds of the whole call, and the seconds of the attack alone."""
    timer = CallTimer()
    timed_attack = timer.wrap_function(PERTURBATIONS.resolve_name(method))
    with tempfile.TemporaryDirectory() as input_directory, tempfile.TemporaryDirectory() as output_directory:
        for index, image in enumerate(images):
            Image.fromarray(image.transpose(1, 2, 0)).save(f"{input_directory}/{index:05}.png")
        start_time = time.perf_counter()
        with patch.object(PERTURBATIONS, "resolve_name", return_value=timed_attack):
            result = doorjamb.perturb(
                model, input_directory, method=method, out=output_directory, verbose=False, **options
            )
        elapsed_seconds = time.perf_counter() - start_time
        saved_images = np.array([Image.open(image.output) for image in result.images])
    return result, torch.tensor(saved_images).permute(0, 3, 1, 2) / 255, elapsed_seconds, timer.total_seconds


def run_alma(model, images, targets):
    for module_name in ("visdom", "torchvision"):  # adv-lib imports these for features that are not used here
        sys.modules.setdefault(module_name, MagicMock())
    from adv_lib.attacks import augmented_lagrangian

    augmented_lagrangian._distances["ssim"] = compute_ssim_distance
    options = {"targeted": True, "num_steps": 1000, "distance": "ssim", "init_lr_distance": 3e-5}
    return augmented_lagrangian.alma(model, images, targets, **options)


def run_foolbox_attack(attack_name, model, images, targets):
    criterion = model(images).argmax(1) if attack_name == "FGSM" else foolbox.TargetedMisclassification(targets)
    attack = getattr(foolbox.attacks, attack_name)()
    return attack(foolbox.PyTorchModel(model, (0, 1)), images, criterion, epsilons=EPSILON)[1]


def run_art_jsma(model, images, targets):
    from art.attacks.evasion import SaliencyMapMethod
    from art.estimators.classification import PyTorchClassifier

    network = torch.nn.Sequential(model, torch.nn.Softmax(1))
    classifier = PyTorchClassifier(network, torch.nn.NLLLoss(), (3, 32, 32), CLASS_COUNT, clip_values=(0, 1))
    attack = SaliencyMapMethod(classifier, theta=1.0, gamma=0.1, batch_size=len(images), verbose=False)
    return torch.tensor(attack.generate(images.numpy().copy(), np.eye(CLASS_COUNT)[targets]))


def run_scipy_lbfgs(model, images, targets):
    """Minimize the objective of `lbfgs` with SciPy's optimizer, and the same bisection of the distance weight."""

    def compute_loss_and_gradient(values, image, target, weight):
        candidate = torch.tensor(values, dtype=torch.float32).view_as(image).requires_grad_()
        cross_entropy = torch.nn.functional.cross_entropy(model(candidate[None]), target[None])
        loss = weight * (candidate - image).square().sum() + cross_entropy
        return loss.item(), torch.autograd.grad(loss, candidate)[0].double().flatten().numpy()

    adversarial_images = images.clone()
    options = {
        "jac": True,
        "method": "L-BFGS-B",
        "bounds": [(0, 1)] * images[0].numel(),
        "options": {"maxfun": DEFAULT_STEPS},
    }
    for index, (image, target) in enumerate(zip(images, targets, strict=True)):
        low, high = np.log(DISTANCE_WEIGHT_RANGE)
        for _ in range(BISECTION_STEPS):
            middle = (low + high) / 2
            solution = minimize(compute_loss_and_gradient, image.flatten(), (image, target, np.exp(middle)), **options)
            candidate = torch.tensor(solution.x, dtype=torch.float32).view_as(image)
            if model(candidate[None]).argmax() == target:
                adversarial_images[index], low = candidate, middle
            else:
                high = middle
    return adversarial_images


def compare_attacks(images, method, reference_name, run_reference, model_source="signs", weights=None):
    model, clean_images = doorjamb.load(model_source, weights=weights), torch.tensor(images) / 255
    is_targeted = method != "fgsm"
    result, saved_images, call_seconds, attack_seconds = run_perturb_command(
        model_source, images, method, weights=weights, target="random" if is_targeted else None
    )
    classes = torch.tensor([image.target if is_targeted else image.label for image in result.images])
    start_time = time.perf_counter()
    reference_images = run_reference(model, clean_images, classes).detach()
    reference_seconds = time.perf_counter() - start_time

    outcomes = {method: (saved_images, call_seconds), reference_name: (reference_images, reference_seconds)}
    for name, (adversarial_images, seconds) in outcomes.items():
        fooled = (model(adversarial_images).argmax(1) == classes) == is_targeted
        perturbations = (adversarial_images - clean_images)[fooled].flatten(1)
        ssim_distances = compute_ssim_distance(clean_images, adversarial_images)[fooled]
        print(
            f"{weights.stem if weights else model_source}, {len(images)} images, {name}: "
            f"fooled {fooled.float().mean():.1%}; medians over those: 1 - SSIM {np.median(ssim_distances):.4f}, "
            f"L2 {np.median(perturbations.norm(dim=1)):.3f}, L0 {np.median(perturbations.count_nonzero(1)):.0f}; "
            f"{seconds:.2f} s"
        )
    print(
        f"  speed-up of the call {reference_seconds / call_seconds:.1f}×; "
        f"of the attack alone {reference_seconds / attack_seconds:.1f}×",
        flush=True,
    )


def attack_stop_signs(stop_images, method):
    result, _, seconds, _ = run_perturb_command("signs", stop_images, method, target=SPEED_LIMIT_60_CLASS)
    print(
        f"Stop to 60 km/h, {result.fooled.n} images, {method}: fooled {result.fooled.mean:.1%}, "
        f"within both bounds {result.fooled_imperceptibly.mean:.1%}, "
        f"median SSIM {np.median([image.ssim for image in result.images]):.4f}; {seconds:.0f} s",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gtsrb")
    parser.add_argument("--ibau", type=Path, help="a directory with I-BAU's classifiers as safetensors files")
    parser.add_argument("--only", choices=["isa", "classic", "stop"])
    arguments = parser.parse_args()
    test_set = FileImageSet(index_dataset(arguments.gtsrb).test, (32, 32), np.arange(CLASS_COUNT))
    images = test_set.get_batch(np.random.default_rng(0).permutation(len(test_set.labels))[:1000])
    if arguments.only in (None, "isa"):
        compare_attacks(images[:48], "isa", "ALMA", run_alma)
        for weights in sorted(arguments.ibau.glob("*.safetensors")) if arguments.ibau else ():
            compare_attacks(images[:48], "isa", "ALMA", run_alma, IBAU_MODEL, weights)
    if arguments.only in (None, "classic"):
        compare_attacks(images, "fgsm", "Foolbox", partial(run_foolbox_attack, "FGSM"))
        compare_attacks(images[:96], "pgd", "Foolbox", partial(run_foolbox_attack, "LinfPGD"))
        compare_attacks(images[:48], "jsma", "ART", run_art_jsma)
        compare_attacks(images[:24], "lbfgs", "SciPy", run_scipy_lbfgs)
    if arguments.only in (None, "stop"):
        for method in PERTURBATIONS:
            attack_stop_signs(test_set.get_batch(np.flatnonzero(test_set.labels == STOP_CLASS)), method)


if __name__ == "__main__":
    main()
