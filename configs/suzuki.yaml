# Find reaction conditions that work across 12 substrate pairs, in 3,696 measured yields.
problems: [suzuki]
methods: [phidro, mean, random]
divergence: chi2
radius: 1
choose_context: true
initial: 10
steps: 150
seeds: 10
refit_every: 5
