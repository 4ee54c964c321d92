# @package _global_
# Recover the known subspace of a noisy quadratic ridge function.
defaults:
  - /model@compare.talk: maximum_likelihood
  - /model@compare.classic: active_subspace
  - override /simulator: quadratic

task:
  name: synthetic_quadratic
  function: ridgeline.studies.synthetic_quadratic.run_experiment

study:
  true_dims: [1, 2]
  fixed_dims: [1, 2]  # each case is also fitted with these dimensions
  n_train: 200
  n_test: 1000
  noise_variance: 0.01  # of the output, and of each entry of its gradient
  bic_dims: [1, 2, 3]  # true dimensions for BIC against d
  noise_variances: [0.0, 0.1, 0.5, 2.0]  # for the subspace distance at n_train
  sizes: [30, 60, 120, 400]  # for the subspace distance at noise_variance
