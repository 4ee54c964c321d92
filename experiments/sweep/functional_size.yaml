# @package _global_
# How each model gains from more runs of the cell.
hydra:
  sweeper:
    params:
      study.n_train: 23,46,92,184
