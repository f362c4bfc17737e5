problems: [suzuki]
methods: [phidro, mean, random]
radius: 1
choose_context: true
initial: 10
steps: 10
seeds: 2
refit_every: 5
