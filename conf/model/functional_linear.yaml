_target_: ridgeline.FunctionalLinearModel
knots: null  # by default one to every four points, up to 40
penalty: null  # chosen by GCV by default
keep_outliers: null  # true keeps even error codes; false removes outliers
seed: ${seed}
device: ${device}
