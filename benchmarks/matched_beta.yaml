# The paper config's chi2 closed form again, with the default method's beta of 1.5 in place of 4.
problems: [branin, hartmann3, hartmann6, camel]
methods:
  - {name: chi2 closed form beta 1.5, use: "alternatives:closed_form"}
radius: 1
noise: 0.01
initial: 10
steps: 70
seeds: 10
refit_every: 3
checkpoint_every: 70
