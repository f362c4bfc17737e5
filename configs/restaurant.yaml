# Order steak a day ahead. This is the control: even with the profit function known, robustness does not pay here.
problems: [restaurant]
methods: [phidro, mean]
divergence: chi2
radius: 1
reference: window:48
initial: 20
steps: 130
seeds: 5
refit_every: 10
checkpoint_every: 26
