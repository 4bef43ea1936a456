"""The public commands, one module each."""
