_target_: ridgeline.LinearModel
keep_outliers: null  # true keeps even error codes; false removes outliers
seed: ${seed}
device: ${device}
