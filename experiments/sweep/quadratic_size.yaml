# @package _global_
# Slide 32: the subspace distance against the number of runs, one job for each noise variance.
study:
  true_dims: [1]
  fixed_dims: []
  bic_dims: []
  sizes: [20, 30, 50, 100, 200, 300, 400, 500]
  noise_variances: []

hydra:
  sweeper:
    params:
      study.noise_variance: 0.01,0.05,0.1,0.2
