defaults:
  - _self_
  - data: table
  - model: subspace
  - simulator: own
  - tracking: auto
  - task: null
  - experiment: null
  - launcher: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0
device: auto  # auto, cpu, cuda or cuda:N
out: null  # the directory for the results; by default a new one under outputs/
overwrite: false  # whether earlier results in `out` may be replaced
objective: null  # the metric, or list of metrics, for a sweeper to optimise; by default the task's

hydra:
  callbacks:
    sweep:
      _target_: ridgeline.cli.sweeps.SweepCallback
  job:
    name: ridgeline
    chdir: false
  # The run writes its own config.yaml, once it knows that no earlier one is in the way.
  output_subdir: null
  run:
    dir: ${either:${out},outputs/${now:%Y-%m-%d_%H-%M-%S_%f}}
  sweep:
    dir: ${either:${out},multirun/${now:%Y-%m-%d_%H-%M-%S_%f}}
    subdir: ${hydra.job.num}
