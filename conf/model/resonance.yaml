_target_: ridgeline.ResonanceSurrogate
regressor: null  # subspace, deep_kernel or bayesian, for the leading latents
keep_outliers: null  # true keeps even error codes; false removes outliers
seed: ${seed}
device: ${device}
