# @package _global_
# A multirun as a Slurm array, with one GPU for each job.
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  launcher:
    gres: gpu:1
    cpus_per_task: 4
    mem_gb: 16
    timeout_min: 240
