# @package _global_
# How many runs the talk's algorithm needs to catch up.
hydra:
  sweeper:
    params:
      study.n_train: 125,250,500,1000
