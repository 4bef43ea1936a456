"""A pretrained ImageNet classifier from Hugging Face. Needs `pip install transformers`.

doorjamb perturb examples/resnet.py:resnet50 photo.jpg --target 1 --set model.size=224 --set model.normalize=imagenet
"""

from transformers import ResNetForImageClassification


def resnet50():
    return ResNetForImageClassification.from_pretrained("microsoft/resnet-50", use_safetensors=True)
