# @package _global_
# Choose the next runs: to cut the error, to optimise, or to settle a limit.
task:
  name: suggest
  function: ridgeline.cli.decisions.suggest_runs

model_path: null  # a model file, or the directory of the run that made it
inputs: null  # the inputs table, with bounds or fixed values; by default the range of the runs
minimize: null  # the name of an output
maximize: null
target: null  # a Touchstone file to match
specification: null  # a table of limits, to meet by the widest margin
constraints: null  # a table of limits that must hold
steps: null  # round the inputs to this, or to {NAME: step}
limit: null  # a table of limits, to learn where they are met
pending: null  # a table of runs that are under way
failed: null  # a table of failed runs, besides those that the model knows
count: 10
