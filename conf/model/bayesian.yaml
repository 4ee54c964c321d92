_target_: ridgeline.BayesianSubspaceGP
active_dim: null
chains: 8
warmup: 150
draws: null  # for each chain; by default more are taken while the chains disagree
kernel: null
keep_outliers: null  # true keeps even error codes; false removes outliers
seed: ${seed}
device: ${device}
