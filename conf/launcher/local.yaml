# @package _global_
# submitit's processes on this machine, to try a sweep before it goes to Slurm.
defaults:
  - override /hydra/launcher: bounded_local
