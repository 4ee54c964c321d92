mode: online
project: ${oc.env:WANDB_PROJECT,ridgeline}
entity: null  # by default WANDB_ENTITY, or your account
group: null  # by default the jobs of a multirun share one
