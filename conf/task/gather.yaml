# @package _global_
# Gather the jobs of a multirun into one table and report.
task:
  name: gather
  function: ridgeline.cli.gather.gather_sweep

sweep_path: null  # the multirun's directory
