"""Simulators whose answers are known, for studies and tests."""
