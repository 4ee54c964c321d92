_target_: ridgeline.ARDGP
keep_outliers: false
seed: ${seed}
device: ${device}
