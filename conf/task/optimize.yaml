# @package _global_
# Find the best designs that a surrogate predicts, with intervals.
task:
  name: optimize
  function: ridgeline.cli.decisions.optimize_design

model_path: null  # a model file, or the directory of the run that made it
inputs: null  # the inputs table, with bounds or fixed values; by default the range of the runs
minimize: null  # the name of an output
maximize: null
target: null  # a Touchstone file to match
specification: null  # a table of limits, to meet by the widest margin
constraints: null  # a table of limits that must hold
steps: null  # round the inputs to this, or to {NAME: step}
tolerances: null  # an inputs table of scatter, to maximise the specification's yield
count: 3
level: 0.95  # of the intervals
