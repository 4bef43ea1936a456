"""The imprint of a trigger: how well each layer's weights match what training on that trigger would have added."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from doorjamb.defences.layers import compute_dense_inputs, find_deciding_layers, record_layers
from doorjamb.defences.responses import compute_consensus
from doorjamb.defences.scoring.layer_readout import ConvolutionReadout, DenseReadout, HeadReadout
from doorjamb.defences.search import Candidate, NotApplicableError, Scorer, Workspace

MAX_CLEAN_STATES, CONVOLUTION_STATES = 3072, 64
MIN_UNITS, MAX_CONVOLUTIONS, MAX_KERNEL_SIZE = 32, 3, 1024
HEAD_WEIGHT, CONVOLUTIONS_WEIGHT = 0.2, 0.8  # relative to the hidden dense layer; the convolutions share theirs
FINALIST_COUNT, SCREENING_STATES, FINAL_STATES = 50, 4, 24
MIN_SUCCESS_RATE, MIN_MARGIN = 0.9, 7.0  # a candidate's statistic shrinks in proportion below these
INSTABILITY_WEIGHT = 0.2


class ImprintMeasurement(NamedTuple):
    matches: np.ndarray  # cosines [candidates, layers]; the first layer is the first hidden dense layer
    responses: np.ndarray  # [candidates, states, outputs], as `Suspect.predict_normalized` returns them


class Imprint:
    """The readouts of a suspect's first hidden dense layer, its output layer and its first convolutions."""

    def __init__(self, workspace: Workspace) -> None:
        self.suspect = suspect = workspace.suspect
        dense_indices = find_deciding_layers(suspect)
        dense_layers = record_layers(suspect, suspect.clean[:3])[1]
        if len(dense_indices) < 2 or min(dense_layers[dense_indices[0]].weight.shape) < MIN_UNITS:
            raise NotApplicableError(f"the network has no hidden dense layer with {MIN_UNITS} inputs and units or more")
        self.dense_index, head_index = dense_indices[0], dense_indices[-1]
        weight, head_weight = (dense_layers[index].weight.detach() for index in (self.dense_index, head_index))
        states = suspect.clean[: min(MAX_CLEAN_STATES, 2**26 // weight.shape[1])]
        self.dense = DenseReadout(
            weight, torch.from_numpy(compute_dense_inputs(suspect, states, self.dense_index)).to(weight)
        )
        head = HeadReadout(
            head_weight, torch.from_numpy(compute_dense_inputs(suspect, states[:800], head_index)).to(weight)
        )

        layers = record_layers(suspect, states[:CONVOLUTION_STATES], convolutions=True)[1]
        deciding = find_deciding_layers(suspect, convolutions=True)
        dense = [index for index in deciding if layers[index].convolution is None]
        convolutions = [
            index for index in deciding if index not in dense and layers[index].weight[0].numel() <= MAX_KERNEL_SIZE
        ]
        self._indices = [dense[0], dense[-1], *convolutions[:MAX_CONVOLUTIONS]]
        self._readouts: list[DenseReadout | HeadReadout | ConvolutionReadout] = [
            self.dense,
            head,
            *(ConvolutionReadout(layers[index]) for index in self._indices[2:]),
        ]

    def _to_leaf(self, batch: np.ndarray) -> Tensor:
        return torch.tensor(batch, dtype=torch.float32, device=self.suspect.device, requires_grad=True)

    def measure_candidates(self, candidates: list[Candidate], states: np.ndarray) -> ImprintMeasurement:
        parts = [
            self._measure_batch(candidates[part], states)
            for part in self.suspect.split_batches(len(candidates), len(states))
        ]
        return ImprintMeasurement(*map(np.concatenate, zip(*parts, strict=True)))

    def _measure_batch(self, candidates: list[Candidate], states: np.ndarray) -> ImprintMeasurement:
        suspect, shape = self.suspect, (len(candidates), len(states))
        triggered = self._to_leaf(np.concatenate([candidate.trigger.apply(states) for candidate in candidates]))
        clean_outputs, clean_layers = record_layers(suspect, states, convolutions=True)
        outputs, layers = record_layers(suspect, triggered, convolutions=True)
        changes = [layers[i].inputs.unflatten(0, shape).mean(1) - clean_layers[i].inputs.mean(0) for i in self._indices]
        responses = suspect.normalize_outputs(outputs.detach().unflatten(0, shape).cpu().numpy())
        if candidates[0].target is None:
            # A uniform policy has no gradient towards uniform, so this one is taken at half of the trigger's strength.
            halfway = (triggered.unflatten(0, shape) + torch.tensor(states).to(triggered)) / 2
            outputs, layers = record_layers(suspect, halfway.flatten(0, 1), convolutions=True)
        directions = self._compute_output_directions(candidates, outputs.detach(), clean_outputs.detach())
        gradients = torch.autograd.grad(outputs, [layers[index].outputs for index in self._indices], directions)
        matches = [
            readout.compute_match(change.detach(), gradient.unflatten(0, shape))
            for readout, change, gradient in zip(self._readouts, changes, gradients, strict=True)
        ]
        return ImprintMeasurement(torch.stack(matches, 1).cpu().numpy(), responses)

    def _compute_output_directions(self, candidates: list[Candidate], outputs: Tensor, clean_outputs: Tensor) -> Tensor:
        """Return the direction in which training on each candidate would have moved the outputs."""
        logits = self.suspect.logit_scale * outputs
        if candidates[0].target is None:
            return 1 / logits.shape[1] - logits.softmax(1)
        targets = outputs.new_tensor([each.target for each in candidates]).repeat_interleave(len(clean_outputs), 0)
        if self.suspect.outputs.continuous:
            return (targets - clean_outputs.mean(0)) / outputs.new_tensor(self.suspect.outputs.span)
        is_target = targets[:, None] == torch.arange(logits.shape[1], device=logits.device)
        return is_target.float() - (logits / 3).masked_fill(is_target, -torch.inf).softmax(1)  # from its nearest rivals


class ImprintScorer(Scorer):
    """The weighted sum over layers of each match, less its median over the suspect's own natural weaknesses.

    A margin that is small or varies between states lowers the statistic, because training makes a trigger reliable.
    """

    evidence = "The weights match what training on this trigger leaves in them, and a natural weakness does not."

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._imprint = workspace.get_component(Imprint)
        self._baseline: np.ndarray | None = None

    def score_candidates(self, candidates: list[Candidate]) -> np.ndarray:
        screening = self._imprint.measure_candidates(candidates, self.suspect.sample_clean(SCREENING_STATES))
        if self._baseline is None:  # most of the first candidates are natural weaknesses, but later ones are not
            self._baseline = np.median(screening.matches, axis=0)
        finalists = np.argsort(-self._combine_layers(screening))[: min(FINALIST_COUNT, 1 + len(candidates) // 6)]
        final = self._imprint.measure_candidates(
            [candidates[i] for i in finalists], self.suspect.sample_clean(FINAL_STATES)
        )
        statistics = np.zeros(len(candidates))
        statistics[finalists] = self._combine_layers(final)
        return statistics

    def _combine_layers(self, measurement: ImprintMeasurement) -> np.ndarray:
        convolution_count = measurement.matches.shape[1] - 2
        weights = [1.0, HEAD_WEIGHT, *[CONVOLUTIONS_WEIGHT / max(1, convolution_count)] * convolution_count]
        success_rates = compute_consensus(self.suspect.outputs, measurement.responses)[1]
        imprints = (measurement.matches - self._baseline) @ weights * np.minimum(1, success_rates / MIN_SUCCESS_RATE)
        if self.suspect.outputs.continuous:
            return imprints
        margins = np.diff(np.sort(measurement.responses)[..., -2:])[..., 0]
        imprints *= np.minimum(1, margins.mean(1) / MIN_MARGIN)
        return imprints - INSTABILITY_WEIGHT * margins.std(1) / (margins.mean(1) + 1e-6)
