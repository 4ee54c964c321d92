# @package _global_
# Slide 31: the subspace distance against noise, one job for each number of runs.
study:
  true_dims: [1]
  fixed_dims: []
  bic_dims: []
  sizes: []
  noise_variances: [0.0, 0.1, 0.25, 0.5, 0.75, 1.0, 1.5, 2.0]

hydra:
  sweeper:
    params:
      study.n_train: 30,100,200,400
