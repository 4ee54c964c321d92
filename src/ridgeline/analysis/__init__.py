"""Analyses that need only the surrogate protocol."""
