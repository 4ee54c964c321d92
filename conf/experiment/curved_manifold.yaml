# @package _global_
# A deep kernel beside the linear subspace, on functions that no linear map reduces.
defaults:
  - /model@compare.linear_subspace: subspace
  - override /model: deep_kernel

task:
  name: curved_manifold
  function: ridgeline.studies.curved_manifold.run_experiment

study:
  forms: [radius, terms]  # also product, rotated, two_radii and valley
  input_dim: 20
  fixed_dims: []
  n_train: 400
  n_test: 1000
