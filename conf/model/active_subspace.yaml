_target_: ridgeline.ActiveSubspace
active_dim: null  # by default chosen by leave-one-out error, up to max_dim
max_dim: 6
bootstrap: 200
kernel: null
keep_outliers: null  # true keeps even error codes; false removes outliers
seed: ${seed}
device: ${device}
