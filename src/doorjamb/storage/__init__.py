"""Output directories, checkpoints and stored settings."""
