# @package _global_
# Fit poles to a Touchstone file or a directory of them, and write netlists.
task:
  name: vector_fit
  function: ridgeline.cli.vector_fit.fit_files
  products: [netlists, touchstone, fits]

order: null  # by default the lowest that reaches the noise, or the tolerance
tolerance: null  # an RMS error
max_order: 200
constant: true
proportional: false
delay: null  # seconds, for all ports or a list; found by default, and 0 for none
conjugate: false  # whether the files are in exp(-jwt), against the Touchstone standard
passivity: enforce  # unless the device is active; or force, check or skip
grid:  # of the Touchstone file that is written; by default the data's own
  start: null  # Hz
  stop: null
  points: null
  log: false
  hz: null  # or a list of frequencies
