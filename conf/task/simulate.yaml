# @package _global_
# Run a simulator over a design, keeping each run as it finishes.
task:
  name: simulate
  function: ridgeline.cli.simulate.simulate_table

gradients: false  # whether to call its value_and_gradient
batch_size: null  # runs in one call; by default the simulator's own, or 1
cache: true
