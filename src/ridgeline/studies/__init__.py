"""The papers' studies, each one Hydra experiment."""
