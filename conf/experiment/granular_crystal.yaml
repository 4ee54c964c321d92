# @package _global_
# A solitary wave in a chain of beads, under manufacturing scatter.
defaults:
  - /model@compare.talk: maximum_likelihood
  - _self_
  - override /simulator: granular_chain

task:
  name: granular_crystal
  function: ridgeline.studies.granular_crystal.run_experiment

compare:
  talk:
    active_dim: 1  # as on the slides

study:
  cases:  # the inputs that vary, and two outputs; the others stay at the middle of their range
    modulus: [width_10, speed_10]
    radius: [speed_20, amplitude_20]
  fixed_dims: []
  n_train: 500
  n_test: 1000
  scatter: 0.01  # the inputs' standard deviation over their mean
  samples: 100000
  n_direct: 4000  # chains simulated to check the propagation
  n_local: 200  # runs inside the scatter, for a second surrogate
