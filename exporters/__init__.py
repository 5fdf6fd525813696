"""Turns the model suite into a Triton model repository."""
