# The three cases of Wang et al. (Nature, 2024): find the conditions with the best mean, in 100 experiments.
problems: [amination_any_additive, deoxyfluorination, borylation_above_50]
methods: [phidro]
radius: 0
choose_context: true
initial: 10
steps: 90
seeds: 50
refit_every: 5
checkpoint_every: 90
