# @package _global_
# Push the inputs' scatter through a surrogate.
task:
  name: propagate
  function: ridgeline.cli.propagate.propagate_inputs
  products: [samples.csv]

model_path: null  # a model file, or the directory of the run that made it
inputs: null  # the inputs table; or give your own samples with data.path
correlation: null  # a table of pairs of inputs, or a matrix
output: null  # a name or a list of them; by default all
specification: null  # a table of limits, whose joint yield is then the result
samples: 100000
quantiles: [0.01, 0.05, 0.5, 0.95, 0.99]
above: null  # a limit, or {NAME: limit}, for the probability of passing it
below: null
level: 0.95  # of the intervals
