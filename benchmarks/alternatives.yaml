# The default method beside alternatives to each of its parts, on seeds that no shipped config uses.
problems: [branin, hartmann3, hartmann6]
methods:
  - phidro
  - {name: beta 0.5, use: "alternatives:beta_half"}
  - {name: beta 4, use: "alternatives:beta_4"}
  - {name: no curiosity, use: "alternatives:no_curiosity"}
  - {name: pointwise, use: "alternatives:pointwise"}
  - {name: Thompson, use: "alternatives:thompson"}
  - {name: qLogNEI, use: "alternatives:noisy_improvement"}
  - {name: Matern, use: "alternatives:matern"}
  - {name: BoTorch GP, use: "alternatives:botorch_gp"}
radius: 1
noise: 0.01
initial: 10
steps: 50
seeds: [100, 101, 102, 103, 104, 105]
refit_every: 3
checkpoint_every: 50
