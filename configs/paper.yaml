# The comparison of Husain, Nguyen and van den Hengel (2023), with every baseline, and one beta for all of theirs.
# The tv and kl radii give the same worst case as the chi2 ball for values that rise evenly over the contexts.
# Of six Wasserstein radii, 0.2 has about the least regret when the functions are known.
problems: [branin, hartmann3, hartmann6, camel]
methods:
  - phidro
  - average
  - pointwise
  - {name: chi2 closed form, use: closed_form}
  - {name: tv closed form, use: closed_form, divergence: tv, radius: 0.67}
  - {name: chi2 dual, use: dual}
  - {name: tv dual, use: dual, divergence: tv, radius: 0.67}
  - {name: kl dual, use: dual, divergence: kl, radius: 0.52}
  - {name: mmd, problems: [branin, hartmann3]}
  - {name: wasserstein, use: phidro, divergence: wasserstein, radius: 0.2}
  - stableopt
  - mean
  - gp_ucb
  - random
divergence: chi2
radius: 1
noise: 0.01
initial: 10
steps: 70
seeds: 16
refit_every: 3
checkpoint_every: 35
