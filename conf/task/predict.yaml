# @package _global_
# Predict at the rows of a table, with intervals.
task:
  name: predict
  function: ridgeline.cli.predict.predict_table

model_path: null  # a model file, or the directory of the run that made it
level: 0.95  # of the interval
part: null  # of a calibrated model: real (the default), simulator or discrepancy
export: null  # for spectra: touchstone, spice, or both in a list
grid:  # of curves and spectra; by default the runs' own
  start: null
  stop: null
  points: null
  log: false
  hz: null  # or a list of values
