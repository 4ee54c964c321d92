_target_: ridgeline.EllipticPDE
correlation_length: 1.0
terms: 100
cells: 100
