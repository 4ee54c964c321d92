"""Transforms of inputs and outputs."""
