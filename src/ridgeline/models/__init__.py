"""Posteriors: exact, sparse, with derivatives, on feature maps, and their ensemble."""
