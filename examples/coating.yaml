# Find a paint that sticks on site, where neither the surface nor the weather is ours to choose.
# The data in coating.csv are synthetic: coating.py makes them.
format: 1
parameters:
  resin: {levels: [epoxy, acrylic, urethane]}
  hardener: {low: 5, high: 30}  # % by mass
  thinner: {low: 0, high: 20}  # % by mass
contexts:
  surface: {levels: [steel, aluminium, galvanised]}
  humidity: {low: 20, high: 95}  # %
outcome: adhesion  # MPa
constraints:
  - {coefficients: {hardener: 1, thinner: 1}, at_most: 35}
divergence: chi2
radius: 1
n_initial: 30
