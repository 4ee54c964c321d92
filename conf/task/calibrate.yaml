# @package _global_
# Infer unknown inputs from measurements, and correct the surrogate.
task:
  name: calibrate
  function: ridgeline.cli.calibrate.calibrate_model

model_path: null  # a model file, or the directory of the run that made it
inputs: null  # the inputs table, with the priors
unknown: null  # the inputs to infer; by default the table's, or those that were not measured
correlation: null  # of the priors: a table of pairs of inputs, or a matrix
view: null  # if only part of a spectrum was measured: magnitude, db, S21_db, ...
noise: null  # its standard deviation: a number, a list or a column; by default inferred
discrepancy: true  # or false, or regression
ports: false  # infer each port's delay and loss: true, or the delay's prior spread in seconds
method: modular  # or joint
chains: null
draws: null  # for each chain; by default more are taken while the chains disagree
warmup: null
level: 0.95  # of the intervals
