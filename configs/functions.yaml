# Eight test functions, two of them kinked, with chosen contexts. The noise is 2% of each one's standard deviation.
problems:
  - {name: ridge, noise: 0.01}
  - {name: branin, noise: 1}
  - {name: camel, noise: 0.5}
  - {name: hartmann3, noise: 0.02}
  - {name: hartmann6, noise: 0.008}
  - {name: ackley, noise: 0.03}
  - {name: modified_branin, noise: 0.7}
  - {name: newsvendor, noise: 0.03}
methods: [phidro]
divergence: chi2
radius: 1
choose_context: true
initial: 10
steps: 60
seeds: 16
refit_every: 3
checkpoint_every: 60
