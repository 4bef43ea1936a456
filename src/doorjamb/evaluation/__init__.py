"""Episode collection and metrics. No attack or defence evaluates itself."""
