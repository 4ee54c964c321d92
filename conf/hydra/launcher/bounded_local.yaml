_target_: hydra_plugins.ridgeline_launcher.local.BoundedLocalLauncher
n_jobs: null  # at once; by default one for each GPU, or else for each core
submitit_folder: ${hydra.sweep.dir}/.submitit/%j
timeout_min: 240
cpus_per_task: null
gpus_per_node: null  # by default every job sees the GPUs that the launch sees
tasks_per_node: 1
mem_gb: null
nodes: 1
name: ${hydra.job.name}
stderr_to_stdout: false
