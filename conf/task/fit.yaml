# @package _global_
# Learn a surrogate from a table of runs or a directory of spectra, and validate it.
defaults:
  - override /model: auto
task:
  name: fit
  function: ridgeline.cli.fit.fit_table

validation:
  folds: null  # by default 5, or one held-out fifth above 500 runs
  test_fraction: null  # hold out this share once, instead of cross-validating
