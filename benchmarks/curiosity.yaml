# The bound on the average with and without curiosity, where the world sets the contexts. No shipped config has these seeds.
problems: [branin, hartmann3, hartmann6]
methods:
  - average
  - {name: with curiosity, use: "curiosity:curious"}
radius: 1
noise: 0.01
initial: 10
steps: 50
seeds: [100, 101, 102, 103, 104, 105]
refit_every: 3
checkpoint_every: 50
