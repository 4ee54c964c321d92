_target_: ridgeline.SubspaceGP
active_dim: null  # chosen for each output by default
kernel: null  # a GPyTorch kernel, by its _target_
keep_outliers: null  # true keeps even error codes; false removes outliers
seed: ${seed}
device: ${device}
