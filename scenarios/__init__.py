"""The bundled run plans."""
