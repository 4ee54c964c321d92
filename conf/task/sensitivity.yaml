# @package _global_
# Rank a surrogate's inputs by Sobol indices and activity scores.
task:
  name: sensitivity
  function: ridgeline.cli.sensitivity.rank_inputs

model_path: null  # a model file, or the directory of the run that made it
inputs: null  # the inputs table; by default each input is spread as in the runs
correlation: null  # a table of pairs of inputs, or a matrix
output: null  # a name or a list of them; by default all
samples: null  # by default about a million evaluations' worth
active_dim: null  # how many leading directions count towards activity; by default all
level: 0.95  # of the intervals
