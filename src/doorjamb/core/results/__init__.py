"""Result schemas, one module per command."""
