"""The Gaussian log density, and batched optimisers."""
