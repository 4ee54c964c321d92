"""The Hydra entry point, its tasks and the studies."""
