"""Figures, the HTML report and wandb."""
