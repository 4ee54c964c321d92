# @package _global_
# Other true permittivities, under the default's discrepancy and the chapter's.
hydra:
  sweeper:
    params:
      study.permittivity: 2.4,3.17,3.7
      calibration.discrepancy: true,regression,false
