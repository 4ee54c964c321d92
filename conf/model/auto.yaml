# The default of task=fit: subspace for scalar outputs, curve for curves, resonance for spectra.
_target_: ridgeline.SubspaceGP
active_dim: null  # for scalar outputs
kernel: null  # for scalar outputs
regressor: null  # for curves and spectra
keep_outliers: null  # true keeps even error codes; false removes outliers
seed: ${seed}
device: ${device}
