# @package _global_
# Find a metamaterial cell that meets a mask at the best yield, and check it.
defaults:
  - override /model: resonance
  - override /simulator: metamaterial_cell

task:
  name: inverse_design
  function: ridgeline.studies.inverse_design.run_experiment

study:
  n_train: 92
  count: 3  # of designs
  n_check: 300  # parts that are simulated
  bounds: {width: [0.55, 1.45], angle: 10.0, permittivity: [2.3, 3.7]}
  scatter: {width: 0.03, angle: 2.0, permittivity: 0.06}  # standard deviations
  mask:
    - {quantity: S21_db, start: 12.95e+9, stop: 13.05e+9, maximum: -12.0}
    - {quantity: S21_db, start: 13.9e+9, stop: 14.3e+9, minimum: -3.5}
