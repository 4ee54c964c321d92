# @package _global_
# A multirun's jobs in parallel on this machine. Set n_jobs to the number of GPUs, if it has any.
defaults:
  - override /hydra/launcher: joblib

hydra:
  launcher:
    n_jobs: 2
