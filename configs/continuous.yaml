# The joint dual ascent on 1,024 samples of a continuous context; modified_branin has two context dimensions.
problems: [ridge, modified_branin]
methods: [dual, phidro, mean]
divergence: chi2
radius: 1
contexts: 1024
noise: 0.01
initial: 10
steps: 80
seeds: 10
refit_every: 3
