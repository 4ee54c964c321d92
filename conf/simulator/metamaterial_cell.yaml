_target_: ridgeline.MetamaterialCell
lengths: [7.0, 5.5]  # of the wires; sizes are in millimetres
period: 8.0
thickness: 1.5
loss_tangent: 0.02
resistance: 0.0  # of the metal, in ohms a square
start: 8.0e+9  # Hz
stop: 20.0e+9
points: 201
