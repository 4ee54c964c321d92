_target_: ridgeline.SpatialTemporalGP
keep_outliers: false
seed: ${seed}
device: ${device}
