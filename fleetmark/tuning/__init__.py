"""Finds the server settings under which a model keeps its bound at the highest rate."""
