# @package _global_
# The same comparison of methods, on your simulator and inputs table.
defaults:
  - /model@compare.talk: maximum_likelihood
  - /model@compare.classic: active_subspace

task:
  name: own_simulator
  function: ridgeline.studies.own_simulator.run_experiment

inputs: null  # the inputs table, which the runs are drawn from
correlation: null

study:
  fixed_dims: []
  n_train: 100
  n_test: 50
