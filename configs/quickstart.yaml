# A one-minute tour, offline. The decision that is best on average collapses in unusual contexts.
problems: [ridge]
methods: [phidro, dual, mean]
divergence: chi2
radius: 1
contexts: 128  # samples of the continuous context
noise: 0.02
initial: 8
steps: 25
seeds: 4
checkpoint_every: 3
