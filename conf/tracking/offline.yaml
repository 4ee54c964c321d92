mode: offline
project: ${oc.env:WANDB_PROJECT,ridgeline}
entity: null  # by default WANDB_ENTITY, or your account
group: null  # by default the jobs of a multirun share one
name: null  # by default WANDB_NAME, or the task, the data and what sets this job apart
tags: []  # added to those for the task, the data and the model
