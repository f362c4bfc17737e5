# Four problems with published results. Nothing shifts: regret is that of the true expectation.
problems: [ackley, hartmann, modified_branin, newsvendor]
methods: [phidro]
divergence: chi2
radius: decay:2.71
reference: observed
evaluation: {radius: 0}
initial: 5
steps: 195
seeds: 32
refit_every: 3
checkpoint_every: 39
