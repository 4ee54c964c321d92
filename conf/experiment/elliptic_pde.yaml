# @package _global_
# Diffusion through a random medium, with 100 inputs.
defaults:
  - /model@compare.talk: maximum_likelihood
  - /model@compare.classic: active_subspace
  - override /simulator: elliptic_pde

task:
  name: elliptic_pde
  function: ridgeline.studies.elliptic_pde.run_experiment

study:
  correlation_lengths: [1.0, 0.1]  # or stored runs instead, with data.path
  fixed_dims: [1, 2]  # each case is also fitted with these dimensions
  n_train: 300
  n_test: 1000
  test_fraction: 0.2  # of stored runs
