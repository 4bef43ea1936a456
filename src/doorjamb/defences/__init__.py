"""Detection and repair, from a model and clean inputs alone."""
