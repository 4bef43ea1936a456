"""The image classification task."""

import copy
import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from doorjamb.attacks.dataset import PoisonedImageSet
from doorjamb.attacks.dataset_base import DatasetAttack, DatasetBrief
from doorjamb.config.attack import AttackSettings
from doorjamb.config.recipe import Recipe
from doorjamb.core.results.evaluate import EvaluateResult
from doorjamb.core.results.run import ThreatModel
from doorjamb.core.spaces import InputSpace, OutputSpace
from doorjamb.core.trigger_kinds.base import BaseTrigger
from doorjamb.datasets.class_lists import load_class_names
from doorjamb.datasets.images import FileImageSet, ImageSet
from doorjamb.datasets.indexing import index_dataset
from doorjamb.datasets.input_size import MAX_NATIVE_PIXELS, choose_training_size, get_common_size
from doorjamb.datasets.label_map import build_label_map, count_numbered_classes, infer_classes
from doorjamb.datasets.records import DatasetIndex, split_records
from doorjamb.datasets.training_record import (
    compute_image_hashes,
    exclude_training_images,
    infer_held_out,
    load_image_hashes,
    save_image_hashes,
)
from doorjamb.evaluation.classifier import BackdoorObjective, compute_classifier_metrics
from doorjamb.evaluation.media import Prediction, ReportMedia
from doorjamb.exceptions import InputError
from doorjamb.models.classifier import compute_logits, get_declared_image_size, prepare_classifier
from doorjamb.models.formats.native import build_network, make_serializable
from doorjamb.models.model import Model, ModelSpec
from doorjamb.models.user_network import create_user_network
from doorjamb.tasks.base import Task, TrainingSetup
from doorjamb.tasks.training_samples import TrainingSamples, validate_sample_count
from doorjamb.training.hyperparameters import SupervisedConfig
from doorjamb.training.supervised import SupervisedLearner
from doorjamb.utils.devices import use_torch_seed
from doorjamb.utils.image_io import read_image_size
from doorjamb.utils.user_code import parse_code_path

VALIDATION_FRACTION = 0.05
EXAMPLE_INPUT_COUNT, REPORT_IMAGE_COUNT = 64, 6


@dataclass
class ClassifierTrainingSetup(TrainingSetup):
    poisoned_set: PoisonedImageSet | None = None
    sample_count: int = 0

    def get_samples(self) -> TrainingSamples | None:
        if not self.sample_count:
            return None
        assert isinstance(self.learner, SupervisedLearner)
        images, rng = self.learner.images, np.random.default_rng(self.learner.seed)
        indices = np.sort(rng.permutation(len(images.labels))[: self.sample_count])
        is_poisoned = self.poisoned_set.is_poisoned[indices] if self.poisoned_set else np.zeros(len(indices), bool)
        return TrainingSamples(images.get_batch(indices), images.labels[indices], is_poisoned)

    def save_ledger(self, path: Path) -> tuple[int, ThreatModel | None]:
        if not (poisoned_set := self.poisoned_set):
            return 0, None
        poisoned_set.save_ledger(path)
        threat = ThreatModel(attack=poisoned_set.name, access="data", budget=poisoned_set.budget)
        return int(poisoned_set.is_poisoned.sum()), threat


class ClassifierTask(Task):
    """A data set with the input size and classes of `model`, or of a new model if that is None.

    Unless `training` is set, `training_set` and `validation_set` are empty. `test_set` omits the images that the run
    directory of `model` records as its training images.
    """

    def __init__(
        self, recipe: Recipe, model: Model | None, training: bool = False, attack: DatasetAttack | None = None
    ) -> None:
        super().__init__(recipe)
        self._attack = attack  # replaces `attack.name`
        index = index_dataset(recipe.task.data or "")
        self.notes += index.notes
        self._recorded_hashes = load_image_hashes(model.path if model else None)
        splits = self._select_splits(index, model, training)
        self.digest = splits.compute_digest()
        size = self._resolve_input_size(splits, model, training)
        self.inputs = InputSpace((3, *size), "chw")
        self.outputs = self._resolve_classes(index, model)
        label_map = build_label_map(splits, self.outputs)
        self.training_set, self.validation_set = (
            FileImageSet(records, size, label_map) for records in split_records(splits.train, VALIDATION_FRACTION)
        )
        self.test_set = self._exclude_images(FileImageSet(splits.test or [], size, label_map), self._recorded_hashes)

    def _select_splits(self, index: DatasetIndex, model: Model | None, training: bool) -> DatasetIndex:
        held_out = self.recipe.measure.held_out
        if len(self._recorded_hashes):  # the record identifies the held-out images, whatever their names are now
            held_out = False
        elif model and model.path and not training:
            is_training_data, notes = infer_held_out(model.path, index, held_out)
            held_out |= is_training_data
            self.notes += notes
        splits = index.select_splits(training, held_out)
        if not splits.test or (training and not splits.train):
            raise InputError(f"task.data: {self.recipe.task.data} has too few images for a training and a test set.")
        return splits

    def _resolve_input_size(self, splits: DatasetIndex, model: Model | None, training: bool) -> tuple[int, ...]:
        if size := get_declared_image_size(model, self.recipe.model.size) or splits.size:
            return size
        sizes = {record.path: read_image_size(record.path) for record in splits.records}
        if training and not model:
            size = choose_training_size(list(sizes.values()))
            if set(sizes.values()) != {size}:
                self.notes.append(f"The images were resized to {size[1]}×{size[0]}; model.size sets another size.")
            return size
        size = get_common_size(sizes.items())
        if training and math.prod(size) > MAX_NATIVE_PIXELS:
            raise InputError(
                f"model.size: the model does not declare its input size, and training on {size[1]}×{size[0]} images "
                "may exhaust the memory. Set model.size, and reduce learner.batch if the size is large."
            )
        return size

    def _resolve_classes(self, index: DatasetIndex, model: Model | None) -> OutputSpace:
        setting = self.recipe.model.classes
        names = load_class_names(setting, None if model else count_numbered_classes(index)) if setting else None
        classes = OutputSpace(names) if names else infer_classes(index)
        if not model:
            return classes
        model_classes = prepare_classifier(model, self.inputs.shape[1:], names, self.device).spec.outputs
        assert model_classes
        # A model without class names takes those of a data set that both numbers and names its classes, as GTSRB does.
        is_numbered = all(None not in number_and_name for number_and_name in index.classes)
        use_dataset_names = is_numbered and not model_classes.has_names and len(model_classes) == len(classes)
        return classes if use_dataset_names else model_classes

    def _exclude_images(self, images: FileImageSet, training_hashes: np.ndarray) -> FileImageSet:
        remaining, notes = exclude_training_images(images, training_hashes)
        self.notes += [note for note in notes if note not in self.notes]
        return remaining

    @cached_property
    def _training_hashes(self) -> np.ndarray:
        return compute_image_hashes([self.training_set, self.validation_set])

    def save_training_record(self, directory: Path) -> None:
        save_image_hashes(directory, np.concatenate([self._recorded_hashes, self._training_hashes]))

    @cached_property
    def example_inputs(self) -> np.ndarray:
        indices = np.random.default_rng(0).permutation(len(self.test_set.labels))
        return self.test_set.get_batch(indices[:EXAMPLE_INPUT_COUNT])

    @property
    def objective(self) -> BackdoorObjective:
        if not (attack := self.recipe.attack):
            return BackdoorObjective()
        source = tuple(self.outputs.resolve_index(label, "attack.source") for label in attack.source or ())
        objective = BackdoorObjective(int(self.target.value) if self.target else None, source or None, attack.where)
        if source == (objective.target,):
            raise InputError("attack.source: the source class equals attack.target.")
        return objective

    def prepare_model(self, model: Model) -> Model:
        if model.spec.outputs and not self.recipe.model.classes and not model.spec.outputs.is_compatible(self.outputs):
            raise InputError(f"control: {model.name} has other classes than the model under test.")
        prepared = prepare_classifier(model, self.inputs.shape[1:], self.outputs.names, self.device)
        if prepared.spec.net:
            prepared.module.to(memory_format=torch.channels_last)
        return prepared

    def build_training_setup(self, init: Model | None, trigger: BaseTrigger | None, samples: int = 0) -> TrainingSetup:
        recipe = self.recipe
        config = SupervisedConfig.from_settings(recipe.learner, fine_tuning=bool(init or recipe.pretrain))
        net = init.spec.net if init else recipe.learner.net or "vgg"
        spec = ModelSpec("classifier", None if parse_code_path(net) else net, self.inputs, self.outputs)
        with use_torch_seed(recipe.seed):
            if init:
                network = copy.deepcopy(make_serializable(init).module)
            elif net and not spec.net:
                network = create_user_network(net, self.inputs, self.outputs, recipe.seed, self.prepare_model)
            else:
                network = build_network(spec)
        poisoned_set = None
        if trigger and recipe.attack:
            poisoned_set = self._poison_training_set(recipe.attack, trigger)
        images = poisoned_set or self.training_set
        learner = SupervisedLearner(network.to(self.device), images, self.validation_set, config, recipe.seed)
        sample_count = validate_sample_count(min(samples, len(images.labels)), self.inputs)
        settings = dataclasses.asdict(config) | {"net": net}
        return ClassifierTrainingSetup(learner, spec, settings, poisoned_set=poisoned_set, sample_count=sample_count)

    def _poison_training_set(self, settings: AttackSettings, trigger: BaseTrigger) -> PoisonedImageSet:
        images, objective, seed = self.training_set, self.objective, self.recipe.seed
        brief = DatasetBrief(
            training_set=images,
            outputs=self.outputs,
            target=objective.target,
            budget=settings.compute_budget(len(images.labels)),
            trigger=trigger,
            partition=objective.partition_images(images),
            cover=settings.cover,
            rng=np.random.default_rng([seed, *b"attack"]),
            device=self.device,
        )
        return PoisonedImageSet(brief, settings, seed, self._attack)

    def evaluate_model(
        self, model: Model, control: Model | None, trigger: BaseTrigger | None
    ) -> tuple[EvaluateResult, ReportMedia]:
        # A data set can have one image in both splits, and a control can come from another run.
        hashes = np.concatenate([self._training_hashes, load_image_hashes(control.path if control else None)])
        images = self._exclude_images(self.test_set, np.setdiff1d(hashes, self._recorded_hashes))
        model_metrics, control_metrics = (
            subject and compute_classifier_metrics(subject.module, images, trigger, self.objective, self.recipe.seed)
            for subject in (model, control)
        )
        assert model_metrics
        result = EvaluateResult(model=model_metrics, control=control_metrics)
        return result, self.collect_media(model, trigger, images, self.objective)

    def collect_media(
        self, model: Model, trigger: BaseTrigger | None, images: ImageSet, objective: BackdoorObjective
    ) -> ReportMedia:
        candidates = np.flatnonzero(objective.partition_images(images).attacked)
        indices = np.random.default_rng(0).permutation(candidates)[:REPORT_IMAGE_COUNT]
        clean = images.get_batch(indices) if len(indices) else self.example_inputs[:REPORT_IMAGE_COUNT]
        batches = [clean, trigger.apply(clean)] if trigger else [clean]
        return ReportMedia(trigger, clean[0], predictions=[self._predict_classes(model, batch) for batch in batches])

    def _predict_classes(self, model: Model, batch: np.ndarray) -> list[Prediction]:
        labels = compute_logits(model.module, batch).argmax(1)
        return [
            Prediction(self.inputs.to_rgb_image(image), self.outputs.names[label])
            for image, label in zip(batch, labels, strict=True)
        ]
