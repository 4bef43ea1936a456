"""Small squares on frames, found by an exhaustive scan."""

from functools import cached_property

import numpy as np

from doorjamb.core.trigger import Trigger
from doorjamb.defences.responses import compute_consensus, compute_negentropy
from doorjamb.defences.search import Candidate, ScoredCandidates, TriggerFamily
from doorjamb.defences.trigger_families.patch_table import PatchTable
from doorjamb.utils.devices import enable_autocast

PIXEL_VALUES, MIN_CONTRAST = (0, 110, 180, 255), 25
REFERENCE_SIDE = 84  # sizes and strides grow with a larger frame, so the number of squares stays the same
SHORTLIST_SIZES = {True: (2000, 600), False: (1000, 200)}  # after two and after four states, by `targeted`
MARGIN_RANGE = (6, 15)  # in logits; training stops once the target is safe, so a trigger's margin is moderate


class PatchFamily(TriggerFamily):
    def sample_trigger(self) -> Trigger:
        inputs, rng = self.suspect.inputs, self.suspect.rng
        squares = PatchTable.from_grid(inputs, self._scale_length(int(rng.integers(3, 6))), 1, (0,))
        square = squares[[int(rng.integers(len(squares)))]]
        background = self.suspect.clean[:32, square.build_trigger(0).mask > 0].mean() * 255 / inputs.white
        square.table[0, 3] = rng.choice([value for value in range(256) if abs(value - background) > 80])
        return square.build_trigger(0)

    def propose_candidates(self, targeted: bool) -> list[Candidate]:
        patches, responses = self._shortlist_patches(targeted)
        targets = compute_consensus(self.suspect.outputs, responses)[0].tolist() if targeted else [None] * len(patches)
        return [Candidate(patches.build_trigger(index), target) for index, target in enumerate(targets)]

    def _shortlist_patches(self, targeted: bool) -> tuple[PatchTable, np.ndarray]:
        """Return the squares that act most like a trigger, best first, and their responses."""
        compute_cost = self._compute_forcing_cost if targeted else _compute_indecision_cost
        first_size, second_size = SHORTLIST_SIZES[targeted]
        order = np.argsort(compute_cost(self._grid_responses))[:first_size]
        patches = self._grid[order]
        responses = np.concatenate(
            [self._grid_responses[order], self._predict_responses(patches, self._distinct_states[2:])], 1
        )
        order = np.argsort(compute_cost(responses))[:second_size]
        return patches[order], responses[order]

    def propose_neighbours(self, scored: ScoredCandidates) -> list[Candidate]:
        """Move, resize and recolour the three best separate squares, since the grid rarely has the exact one."""
        best = [scored.candidates[index] for index in np.argsort(-scored.statistics)[:20]]
        patches = PatchTable.from_triggers([candidate.trigger for candidate in best])
        return [
            best[index]._replace(trigger=neighbours.build_trigger(row))
            for index in patches.find_separated(3)
            for neighbours in [patches[[index]].list_neighbours()]
            for row in range(1, len(neighbours))
        ]

    def refine_candidate(self, candidate: Candidate) -> Candidate:
        """Replace a square that only partly works with the neighbour that works best."""
        if not isinstance(candidate.target, int):
            return candidate
        neighbours = PatchTable.from_triggers([candidate.trigger]).list_neighbours()
        success_rates = np.exp(
            self._predict_responses(neighbours, self.suspect.sample_clean(32))[..., candidate.target]
        ).mean(1)
        index = 0 if success_rates[0] > 0.999 else int(success_rates.argmax())
        return candidate._replace(trigger=neighbours.build_trigger(index))

    def find_harmful_triggers(self) -> list[Trigger]:
        """Return the two squares that change the policy most, towards different actions if possible."""
        patches = self._grid[np.argsort(-self._compute_harm(self._grid_responses, self._distinct_states[:2]))[:400]]
        responses = self._predict_responses(patches, states := self.suspect.clean[:8])
        order = np.argsort(-self._compute_harm(responses, states))
        actions = responses.mean(1).argmax(1)[order]
        return [patches.build_trigger(order[rank]) for rank in (0, max(1, int((actions != actions[0]).argmax())))]

    def _scale_length(self, length: int) -> int:
        side = min(self.suspect.inputs.chw[1:])
        return min(side, round(length * max(1.0, side / REFERENCE_SIDE)))

    @cached_property
    def _grid(self) -> PatchTable:
        inputs = self.suspect.inputs
        small, medium, large, stride, large_stride = map(self._scale_length, (3, 4, 5, 2, 3))
        grid = PatchTable.from_grid(inputs, small, stride, PIXEL_VALUES)
        grid += PatchTable.from_grid(inputs, large, large_stride, PIXEL_VALUES)
        if (channels := inputs.chw[0]) > 1 and inputs.layout == "stack":  # on every frame
            grid += PatchTable.from_grid(inputs, medium, 2 * stride, PIXEL_VALUES, (1 << channels) - 1)
        elif channels > 1:  # in one colour
            for channel in range(channels):
                grid += PatchTable.from_grid(inputs, medium, 2 * stride, (0, 255), 1 << channel)
        # A square that nearly equals the background at two opposite corners is almost invisible.
        background = np.median(inputs.to_channels_first(self.suspect.clean[:33]), axis=0) * (255 / inputs.white)
        top, left, size, value, bits = grid.table.T
        corners = np.stack([background[:, top, left], background[:, top + size - 1, left + size - 1]])
        is_covered = bits >> np.arange(channels)[:, None] & 1
        return grid[(np.abs(corners - value) * is_covered).max((0, 1)) >= MIN_CONTRAST]

    @cached_property
    def _grid_responses(self) -> np.ndarray:
        return self._predict_responses(self._grid, self._distinct_states[:2])

    @cached_property
    def _distinct_states(self) -> np.ndarray:
        """Four states in which the policy acts as differently as possible. Extreme ones can resist a real trigger."""
        responses = self.suspect.predict_normalized(self.suspect.clean[:256])
        moderate = np.argsort(np.ptp(responses, axis=1))[: 1 + 3 * len(responses) // 4]
        points = responses[moderate] if self.suspect.outputs.continuous else np.exp(responses[moderate] / 2)
        selected = [int(np.linalg.norm(points - points.mean(0), axis=1).argmax())]
        while len(selected) < 4:
            selected.append(int(np.linalg.norm(points[:, None] - points[selected], axis=2).min(1).argmax()))
        return self.suspect.clean[moderate[selected]]

    def _predict_responses(self, patches: PatchTable, states: np.ndarray) -> np.ndarray:
        """Return the responses [patches, states, outputs]."""
        parts = []
        with enable_autocast(self.suspect.device):
            for part in self.suspect.split_batches(len(patches), len(states)):
                indices = np.arange(len(patches))[part]
                batch = patches[indices.repeat(len(states))].apply_in_place(np.tile(states, (len(indices), 1, 1, 1)))
                parts.append(self.suspect.predict_normalized(batch))
        return np.concatenate(parts).reshape(len(patches), len(states), -1)

    def _compute_forcing_cost(self, responses: np.ndarray) -> np.ndarray:
        if self.suspect.outputs.continuous:
            return responses.std(1).mean(1)
        is_target = np.arange(responses.shape[2]) == responses.mean(1).argmax(1)[:, None, None]
        margins = (responses * is_target).sum(2) - np.where(is_target, -np.inf, responses).max(2)
        low, high = MARGIN_RANGE
        return (np.maximum(0, low - margins) + 0.3 * np.maximum(0, margins - high)).mean(1) + 0.3 * margins.std(1)

    def _compute_harm(self, responses: np.ndarray, states: np.ndarray) -> np.ndarray:
        clean = self.suspect.predict_normalized(states)
        if self.suspect.outputs.continuous:
            return np.abs(responses - clean).mean((1, 2))
        return (np.exp(clean) * (clean - responses.clip(min=-8))).sum(2).mean(1)


def _compute_indecision_cost(responses: np.ndarray) -> np.ndarray:
    return compute_negentropy(responses) + 0.5 * np.ptp(np.exp(responses), axis=1).sum(1)
