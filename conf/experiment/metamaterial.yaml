# @package _global_
# Calibrate a metamaterial cell's permittivity against made-up measurements.
defaults:
  - override /model: resonance
  - override /simulator: metamaterial_cell

task:
  name: metamaterial
  function: ridgeline.studies.metamaterial.run_experiment

study:
  n_train: 92
  n_observed: 20
  n_test: 50
  prior_mean: 3.0
  prior_variance: 0.5
  permittivity: 3.17  # the truth
  resistance: 0.2  # of the real metal, in ohms a square; the runs lack it
  effect_over_noise: 3.0  # the resistance's RMS effect, over the noise's

calibration:
  discrepancy: true
  method: modular
  draws: null
