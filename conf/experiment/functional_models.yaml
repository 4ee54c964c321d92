# @package _global_
# Four models of a metamaterial cell's spectrum, side by side.
defaults:
  - /model@compare.functional_linear: functional_linear
  - /model@compare.spatial_temporal: spatial_temporal
  - /model@compare.quasi_physical: quasi_physical
  - /model@compare.two_stage: two_stage
  - override /model: resonance
  - override /simulator: metamaterial_cell

task:
  name: functional_models
  function: ridgeline.studies.functional_models.run_experiment

compare:
  quasi_physical:
    oscillators: 2

study:
  n_train: 92
  n_test: 100
