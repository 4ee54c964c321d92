_target_: ridgeline.MaximumLikelihoodGP
active_dim: null  # by default chosen by BIC, up to max_dim
max_dim: 4
optimizer: cayley  # or geoopt's adam or sgd
starts: 4
rounds: 80
kernel: null
keep_outliers: null  # true keeps even error codes; false removes outliers
seed: ${seed}
device: ${device}
