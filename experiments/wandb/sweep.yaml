# A wandb sweep over models, run counts and seeds. Edit the data settings under `command`, then:
#     wandb sweep experiments/wandb/sweep.yaml
#     wandb agent ENTITY/PROJECT/SWEEP_ID
name: model-comparison
method: grid
metric:
  name: test_nrmse
  goal: minimize
parameters:
  model:
    values: [subspace, deep_kernel, ard, linear]
  data.n_train:
    values: [50, 100, 200]
  seed:
    values: [0, 1, 2]
command:
  - ridgeline
  - task=fit
  - data.path=runs.csv
  - data.outputs=y
  - tracking=online
  - ${args_no_hyphens}
