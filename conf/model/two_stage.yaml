_target_: ridgeline.TwoStageSurrogate
order: null  # the number of resonators; by default several are tried
delay: null  # whether the ports have delays; found by default
regressor: null  # subspace, deep_kernel or bayesian, for the leading latents
keep_outliers: null  # true keeps even error codes; false removes outliers
seed: ${seed}
device: ${device}
