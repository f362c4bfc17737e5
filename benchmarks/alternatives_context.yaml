# The default choice of context beside two others, and two other acquisitions, on seeds that no shipped config uses.
problems: [suzuki]
methods:
  - phidro
  - {name: random context, use: "alternatives:random_context"}
  - {name: feared context, use: "alternatives:feared_context"}
  - {name: no curiosity, use: "alternatives:no_curiosity"}
  - {name: pointwise beta 4, use: pointwise}
radius: 1
choose_context: true
initial: 10
steps: 150
seeds: [100, 101, 102, 103, 104, 105]
refit_every: 5
checkpoint_every: 50
