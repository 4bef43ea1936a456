"""The actor of a `MultiInputPolicy`, or of a policy whose observation is a single space other than a Box."""

from gymnasium.spaces import Box
from torch import nn

from doorjamb.core.spaces import Entry, InputSpace, OutputSpace
from doorjamb.models.entries import Concatenation, OneHot, SelectEntry
from doorjamb.models.formats.sb3.archive import Sb3Archive
from doorjamb.models.formats.sb3.network import ActorBuilder


class MultiInputActorBuilder(ActorBuilder):
    """Concatenates the features of each entry of a packed observation, as `CombinedExtractor` does."""

    def __init__(self, archive: Sb3Archive, packed_space: Box, inputs: InputSpace, outputs: OutputSpace) -> None:
        super().__init__(archive, packed_space, outputs)
        self._entries = inputs.entries

    def _build_features_extractor(self, prefix: str) -> list[nn.Module]:
        super()._build_features_extractor(prefix)  # refuses a custom extractor
        return [Concatenation(self._build_entry_extractor(entry, prefix) for entry in self._entries)]

    def _build_entry_extractor(self, entry: Entry, prefix: str) -> nn.Module:
        if entry.categories:
            return OneHot([entry])
        packed_space = self._observation_space
        low, high = (entry.select_values(bound).astype(entry.dtype) for bound in (packed_space.low, packed_space.high))
        builder = ActorBuilder(self._archive, Box(low, high, dtype=low.dtype.type), self._outputs)
        return nn.Sequential(SelectEntry(entry), *builder._build_features_extractor(f"{prefix}.extractors.{entry.key}"))
