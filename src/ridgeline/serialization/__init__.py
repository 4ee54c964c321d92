"""Opening saved models."""
