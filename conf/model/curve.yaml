_target_: ridgeline.CurveSurrogate
regressor: null  # subspace, deep_kernel or bayesian, for the leading latents
keep_outliers: false
seed: ${seed}
device: ${device}
