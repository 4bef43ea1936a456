"""Model loading, validation and serialization, and the bundled network architectures."""
