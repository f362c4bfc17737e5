# Six tables of measured reaction yields: find conditions that work on every substrate, in 100 experiments.
problems: [suzuki, amination, deoxyfluorination, borylation, arylation, amidation]
methods:
  - phidro
  - {name: plates of 8, use: phidro, batch: 8}
  - {name: plates of 24, use: phidro, batch: 24}
divergence: chi2
radius: 0.5
choose_context: true
initial: 10
steps: 90
seeds: 64
refit_every: 5
