# The joint dual ascent on 1,024 samples of a continuous context; modified_branin has two context dimensions.
problems: [ridge, modified_branin]
methods: [dual, phidro, mean]
divergence: chi2
radius: 1
contexts: 1024
noise: 0.01
initial: 10
steps: 30
seeds: 5
refit_every: 3
checkpoint_every: 15
