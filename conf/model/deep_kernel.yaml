_target_: ridgeline.DeepKernelGP
network: null  # your own torch.nn.Module, by its _target_
active_dim: null
kernel: null
optimizer: adam  # or adamw, rmsprop: for the network and the kernel's hyperparameters together
learning_rate: 0.03
steps: 400
keep_outliers: null  # true keeps even error codes; false removes outliers
seed: ${seed}
device: ${device}
