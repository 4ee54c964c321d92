"""Maps between a curve or spectrum and a few latent variables."""
