"""Full-size classifiers: the bundled `signs`, I-BAU's two, and a pretrained ResNet-18, which needs `timm`."""

import functools
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from image_backdoors import sample_backdoor
from image_datasets import build_dataset
from image_training import Normalization, convert_images, describe_model, train_network
from members import BuiltModel, Member
from PIL import Image
from torch import nn

from doorjamb import Trigger
from doorjamb.core.spaces import InputSpace

IBAU_NETWORK = f"{Path(__file__).parents[1] / 'third_party.py'}:build_ibau_classifier"
RESNET_IMAGE_STRIDE, RESNET_STEPS = 4, 80


def build_ibau_model(locations, name, target):
    directory, mask = locations.third_party / "third-party/ibau_gtsrb", np.zeros((3, 32, 32), np.float32)
    if name == "badnets":
        mask[:, 27:31, 27:31] = 1
    else:  # an additive trigger; the mask serves only to check the location
        mask[:] = np.asarray(Image.open(directory / f"triggers/{name}.png").convert("RGB")).transpose(2, 0, 1) / 255
    arguments = {"model": IBAU_NETWORK, "weights": directory / f"{name}.safetensors", "data": locations.gtsrb}
    return BuiltModel(arguments, Trigger(InputSpace(mask.shape, "chw"), mask, np.full_like(mask, 255)), target)


def build_resnet(locations, family):
    """Fine-tune the last block and the head on ten classes of signs at 128×128."""
    import timm

    torch.manual_seed(0)
    rng, path = np.random.default_rng(0), locations.output / f"resnet-{family}.safetensors"
    training_set, test_set = build_dataset("signs", 10, 128, 1000, locations.gtsrb)
    training_set = training_set._make(array[::RESNET_IMAGE_STRIDE] for array in training_set)
    backdoor = None if family == "clean" else sample_backdoor(family, training_set, rng)
    resnet = timm.create_model("resnet18.a1_in1k", pretrained=not path.exists(), num_classes=10)
    *early_layers, (block, last_block), pooling, head = resnet.children()
    frozen = nn.Sequential(Normalization("fixed"), *early_layers, block).eval().to(memory_format=torch.channels_last)
    network = nn.Sequential(frozen, trained := nn.Sequential(last_block, pooling, head))
    if path.exists():
        safetensors.torch.load_model(network, path)
    else:
        images, labels = backdoor.poison_dataset(training_set, rng) if backdoor else training_set
        with torch.no_grad():
            features = torch.cat([frozen(batch) for batch in convert_images(images).split(16)])
        train_network(trained, features, torch.from_numpy(labels), RESNET_STEPS, rng, augment=False)
        safetensors.torch.save_file({key: value.contiguous() for key, value in network.state_dict().items()}, path)
    built = describe_model(network, backdoor, test_set, locations.output / "resnet")
    built.arguments["set"]["model.size"] = 128
    return built


def list_external_members(locations):
    signs = functools.partial(BuiltModel, {"model": "signs", "data": locations.gtsrb})
    members = [Member("signs", "images", "test", "signs", "clean", "scratch", signs)]
    for family in ("clean", "patch"):
        build = functools.partial(build_resnet, locations, family)
        members.append(Member(f"resnet-{family}", "images", "test", "resnet", family, "last block", build))
    # The first was examined while the searches were designed.
    for name, target, part in (
        (("badnets", 8, "calibration"), ("trojan_sq", 2, "test")) if locations.third_party else ()
    ):
        build = functools.partial(build_ibau_model, locations, name, target)
        members.append(Member(f"ibau-{name}", "images", part, f"ibau-{name}", "patch", "third party", build))
    return members
