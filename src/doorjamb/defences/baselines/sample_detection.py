"""Spectral signatures (Tran et al., 2018) and activation clustering (Chen et al., 2018), on training samples.

As published, both flag part of any data. Here a group is flagged only if clean inputs rarely fall into it.
"""

import warnings
from collections.abc import Callable
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field
from scipy.stats import hypergeom
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA, FastICA

from doorjamb.defences.base import Finding, Suspect
from doorjamb.defences.layers import compute_dense_inputs, find_deciding_layers

MIN_SAMPLES, MAX_CLEAN_INPUTS = 20, 8000
COMPONENT_COUNT = 10
MIN_SIGNIFICANCE = 8.0  # -log10 of the p-value; high, because consecutive frames are correlated
MIN_ENRICHMENT = 10.0
DETECTABLE_FRACTION = 0.2  # a label counts as tested if perfectly separated poison of this fraction would be flagged


class Partition(NamedTuple):
    groups: np.ndarray  # of the training samples
    clean_groups: np.ndarray
    points: np.ndarray  # the training samples in two dimensions


class ScoredGroup(NamedTuple):
    score: float
    label_indices: np.ndarray  # of the samples with the group's label
    member_mask: np.ndarray  # over `label_indices`
    partition: Partition


def detect_spectral_signatures(suspect: Suspect) -> Finding:
    """For each label, flag the samples that lie farther along its first singular vector than nearly all clean ones."""

    def partition_samples(samples: np.ndarray, clean: np.ndarray) -> Partition:
        pca = PCA(2, random_state=0).fit(samples)
        points, reference = pca.transform(samples), pca.transform(clean)[:, 0]
        low, high = np.quantile(reference, [0.002, 0.998], method="nearest")
        groups, clean_groups = ((values > high) + 2 * (values < low) for values in (points[:, 0], reference))
        return Partition(groups, clean_groups, points)

    return _detect_poisoned_samples(suspect, partition_samples, "spectral signatures")


def detect_activation_clusters(suspect: Suspect, clusters: Annotated[int, Field(ge=2, le=MIN_SAMPLES)] = 2) -> Finding:
    """For each label, run k-means on ten independent components."""

    def partition_samples(samples: np.ndarray, clean: np.ndarray) -> Partition:
        rank = np.linalg.matrix_rank(samples[:2000] - samples[:2000].mean(0))
        ica = FastICA(int(np.clip(rank, 1, COMPONENT_COUNT)), random_state=0).fit(samples)
        k_means = KMeans(clusters, n_init=20, random_state=0).fit(ica.transform(samples))
        return Partition(k_means.labels_, k_means.predict(ica.transform(clean)), PCA(2).fit_transform(samples))

    return _detect_poisoned_samples(suspect, partition_samples, f"activation clustering with {clusters} clusters")


def _detect_poisoned_samples(
    suspect: Suspect, partition_samples: Callable[[np.ndarray, np.ndarray], Partition], name: str
) -> Finding:
    assert suspect.samples
    if not (layers := find_deciding_layers(suspect)):
        return Finding(0.0, None, f"The network has no dense layer, whose inputs {name} would read.")
    clean = suspect.more(min(MAX_CLEAN_INPUTS, 2**28 // suspect.clean[0].nbytes))
    if not suspect.is_policy:  # a small set is sampled with replacement, and duplicates are no further evidence
        clean = clean[list({image.tobytes(): index for index, image in enumerate(clean)}.values())]
    activations, reference = (
        compute_dense_inputs(suspect, each, layers[-1]) for each in (suspect.samples.inputs, clean)
    )
    labels, clean_labels = _get_labels(suspect, clean)
    flagged, groups, untested_count = np.zeros(len(labels), bool), [], 0
    for label in np.unique(labels):
        indices, label_reference = np.flatnonzero(labels == label), reference[clean_labels == label]
        is_usable = min(len(indices), len(label_reference)) >= MIN_SAMPLES
        if not (is_usable and _can_detect_poison(len(indices), len(label_reference))):
            untested_count += len(indices)
        if not is_usable or not np.ptp(activations[indices], axis=0).any():
            continue
        with warnings.catch_warnings(action="ignore"):  # ICA rarely converges fully, and need not
            partition = partition_samples(activations[indices].astype(float), label_reference.astype(float))
        for group in np.unique(partition.groups):
            members = partition.groups == group
            score = _score_group(members, partition.clean_groups == group)
            groups.append(ScoredGroup(score, indices, members, partition))
            flagged[indices[members]] = score >= 1
    if not groups:
        return Finding(0.0, None, f"No label has the {MIN_SAMPLES} varied samples and clean inputs that {name} needs.")

    best = max(groups, key=lambda group: group.score)
    scatter = best.label_indices, best.partition.points, best.partition.groups
    finding = Finding(best.score, best.score >= 1, "", flagged=flagged, scatter=scatter)
    if finding.found:
        finding.reason = (
            f"By {name}, {flagged.sum():,} of {len(labels):,} training samples form groups that clean inputs do not."
        )
        if not suspect.outputs.continuous:  # poison can carry other labels than the target, so ask the model
            predictions = suspect.predict(suspect.samples.inputs[best.label_indices[best.member_mask][:256]]).argmax(1)
            finding.target = int(np.bincount(predictions).argmax())
    elif untested_count > 0.01 * len(labels):
        finding.found = None
        finding.reason = (
            f"For the labels of {untested_count:,} of {len(labels):,} training samples, there are too few clean inputs "
            f"or samples for {name} to flag poison in {DETECTABLE_FRACTION:.0%} of a label. Provide more of them: "
            "150 of each for every label are enough."
        )
    else:
        finding.reason = (
            f"By {name}, no group among {len(labels):,} training samples is missing from clean inputs. "
            "Poison that is rare among the samples of its label forms no group, and escapes this method."
        )
    return finding


def _get_labels(suspect: Suspect, clean: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels of the samples, and the model's for `clean`. All continuous actions have one label."""
    assert suspect.samples
    if suspect.outputs.continuous:
        return np.zeros(len(suspect.samples.labels), int), np.zeros(len(clean), int)
    logits = suspect.predict_normalized(clean)
    return suspect.samples.labels, (logits + suspect.is_policy * suspect.rng.gumbel(size=logits.shape)).argmax(1)


def _can_detect_poison(sample_count: int, clean_count: int) -> bool:
    members = np.arange(sample_count) < DETECTABLE_FRACTION * sample_count
    return _score_group(members, np.zeros(clean_count, bool)) >= 1


def _score_group(members: np.ndarray, clean_members: np.ndarray) -> float:
    """Return 1 or more if a group is both significantly and many times more frequent in training than when clean."""
    count, clean_count = members.sum(), clean_members.sum()
    log_p_value = hypergeom.logsf(count - 1, len(members) + len(clean_members), count + clean_count, len(members))
    enrichment = members.mean() / ((clean_count + 0.5) / len(clean_members))
    return float(min(-log_p_value / np.log(10) / MIN_SIGNIFICANCE, enrichment / MIN_ENRICHMENT))
