"""Published detection methods, for comparison."""
