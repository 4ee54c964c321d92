_target_: ridgeline.Quadratic
input_dim: 10
active_dim: 2
seed: ${seed}
