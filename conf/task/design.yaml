# @package _global_
# Write a Latin hypercube or Sobol design, ready to simulate.
task:
  name: design
  function: ridgeline.cli.design.write_design

inputs: null  # the inputs table
correlation: null  # a table of pairs of inputs, or a matrix
count: 100
method: lhs  # or sobol
over: bounds  # low to high where a row has both; or distributions, for every row
model_path: null  # a model whose inputs the table's patterns match
