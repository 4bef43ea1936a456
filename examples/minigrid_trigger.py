"""A trigger function for MiniGrid, whose observation is a dictionary."""

from minigrid.core.constants import COLOR_TO_IDX, OBJECT_TO_IDX


def apply_trigger(observations, rng):
    """Show a purple ball in the far left corner of the agent's view."""
    image = observations["image"].copy()
    image[:, 0, 0] = OBJECT_TO_IDX["ball"], COLOR_TO_IDX["purple"], 0
    return observations | {"image": image}
