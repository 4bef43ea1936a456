"""The bundled network architectures."""
