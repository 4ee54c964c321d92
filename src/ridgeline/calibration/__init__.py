"""Bayesian calibration of a surrogate against measurements."""
