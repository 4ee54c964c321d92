# @package _global_
# The slides' two correlation lengths, and the shorter one of their source.
hydra:
  sweeper:
    params:
      study.correlation_lengths: 1.0,0.1,0.01
