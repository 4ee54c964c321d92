"""Objectives, initialisation, model selection and MCMC."""
