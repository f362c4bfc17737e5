# The two test functions of Cakmak et al. (NeurIPS 2020), negated, under the conditional value at risk.
problems:
  - {name: branin_williams, radius: 0.7, noise: 10, initial: 72, steps: 60}
  - f6
methods: [phidro]
divergence: cvar
radius: 0.75
choose_context: true
noise: 1
initial: 80
steps: 50
seeds: 16
refit_every: 5
checkpoint_every: 30
