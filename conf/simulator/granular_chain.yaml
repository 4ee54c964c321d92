_target_: ridgeline.GranularChain
probes: [10, 20]
beads: 47
density: 7900.0
poisson_ratio: 0.3
steps_per_contact: 24
