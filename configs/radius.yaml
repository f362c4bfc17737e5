# Fixed radii against the paper's schedule, all judged in the ball of radius 1.
problems: [branin, hartmann3]
methods:
  - {name: radius 1, use: phidro}
  - {name: radius 0, use: phidro, radius: 0}
  - {name: radius 0.1, use: phidro, radius: 0.1}
  - {name: radius 5, use: phidro, radius: 5}
  - {name: schedule, use: phidro, radius: schedule}
divergence: chi2
radius: 1
noise: 0.01
initial: 10
steps: 50
seeds: 10
refit_every: 3
