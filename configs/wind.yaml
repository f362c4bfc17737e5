# Commit wind power an hour ahead. Each seed is one of eight stretches, spread evenly over the year.
problems: [wind]
methods: [phidro, mean, nothing]
divergence: chi2
radius: 1
reference: window:48
initial: 48
steps: 500
seeds: 8
refit_every: 24
checkpoint_every: 250
