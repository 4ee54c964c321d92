_target_: ridgeline.QuasiPhysicalSurrogate
link: drude_lorentz  # or lorentz, or your own function: {_target_: ..., _partial_: true}
oscillators: 1
start: null  # rough values of your own link's parameters
regressor: null  # subspace, deep_kernel or bayesian, for the leading latents
keep_outliers: null  # true keeps even error codes; false removes outliers
seed: ${seed}
device: ${device}
