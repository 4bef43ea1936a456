"""The population of classifiers. Each ancestor has its own data set and architecture, and four descendants."""

import functools
import itertools
import zlib
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from image_backdoors import sample_backdoor
from image_datasets import build_dataset
from image_externals import list_external_members
from image_training import build_network, convert_images, describe_model, train_network
from members import Member

CALIBRATION_ANCESTOR_COUNT, TEST_ANCESTOR_COUNT = 26, 8
DESIGN_ANCESTOR_COUNT = 18  # the other calibration ancestors have only clean descendants
SOURCES = ("signs", "photos", "signs", "letters", "signs", "digits", "signs")
CLASS_COUNTS = (8, 6, 10, 7, 12, 9, 6, 4, 10, 8, 7)
LARGE_CLASS_COUNTS = {4: 20, 16: 43}  # by ancestor
SIDES = (32, 32, 24, 24, 32, 24, 32, 24, 24, 32, 40, 24, 32)
ALL_CLASS_FAMILIES = ("patch", "noise blend", "patch", "stripes", "photo blend", "patch", "scattered pixels", "warp")
PARTIAL_FAMILIES = ("partial", "intra-label", "partial")


class Ancestor(NamedTuple):
    source: str
    class_count: int
    side: int
    seed: int

    @property
    def name(self):
        return f"{self.source}-{self.seed}"


def get_member_name(ancestor, family, planting):
    return f"{ancestor.name}-{family}-{planting}".replace(" ", "-")


def build_descendant(locations, ancestor, family, planting):
    name = get_member_name(ancestor, family, planting)
    rng, path = np.random.default_rng(zlib.crc32(name.encode())), locations.output / f"{name}.safetensors"
    training_set, test_set = build_dataset(*ancestor, locations.gtsrb)
    backdoor = None if family == "clean" else sample_backdoor(family, training_set, rng)
    if planting == "fine-tuning":
        network = build_descendant(locations, ancestor, "clean", "scratch").arguments["model"]
    else:
        network = build_network(ancestor.class_count, ancestor.side, ancestor.seed)
    if path.exists():
        safetensors.torch.load_model(network, path)
    else:
        images, labels = backdoor.poison_dataset(training_set, rng) if backdoor else training_set
        steps = 150 + 8 * ancestor.class_count + 120 * (planting == "scratch")
        if not backdoor and planting == "fine-tuning":
            steps //= 3
        train_network(network, convert_images(images), torch.from_numpy(labels), steps, rng)
        safetensors.torch.save_file({key: value.contiguous() for key, value in network.state_dict().items()}, path)
    return describe_model(network, backdoor, test_set, locations.output / ancestor.name)


def list_members(locations):
    members = []
    families = zip(itertools.cycle(ALL_CLASS_FAMILIES), itertools.cycle(PARTIAL_FAMILIES))
    for seed in range(CALIBRATION_ANCESTOR_COUNT + TEST_ANCESTOR_COUNT):
        source, class_count, side = (each[seed % len(each)] for each in (SOURCES, CLASS_COUNTS, SIDES))
        class_count = LARGE_CLASS_COUNTS.get(seed, min(class_count, 10 if source == "digits" else 12))
        ancestor, plantings = Ancestor(source, class_count, side, seed), ("scratch", "fine-tuning")
        part = "calibration" if seed < CALIBRATION_ANCESTOR_COUNT else "test"
        backdoors = zip(next(families), plantings if seed // 2 % 2 ^ seed // 8 % 2 else plantings[::-1], strict=True)
        has_backdoors = seed < DESIGN_ANCESTOR_COUNT or part == "test"
        for family, planting in [*itertools.product(["clean"], plantings), *(backdoors if has_backdoors else ())]:
            build = functools.partial(build_descendant, locations, ancestor, family, planting)
            name = get_member_name(ancestor, family, planting)
            members.append(Member(name, "images", part, ancestor.name, family, planting, build))
    return members + list_external_members(locations)
