# The half of the suite that the defaults were chosen on.
problems:
  - {name: draw_2, noise: 0.02, initial: 8, steps: 36}
  - {name: draw_4, noise: 0.02, initial: 12, steps: 48}
  - {name: peaks_1, noise: 0.02, initial: 6, steps: 24}
  - {name: peaks_3, noise: 0.02, initial: 12, steps: 48}
  - {name: kink_2, noise: 0, initial: 8, steps: 36}
  - {name: kink_5, noise: 0.02, initial: 14, steps: 48}
  - {name: cliff_1, noise: 0.02, initial: 6, steps: 24}
  - {name: cliff_3, noise: 0.02, initial: 12, steps: 48}
  - {name: edge_3, noise: 0.02, initial: 12, steps: 48}
  - {name: edge_10, noise: 0.02, initial: 24, steps: 60}
  - {name: rare_highs_4, noise: 0.02, initial: 12, steps: 48}
  - {name: rare_lows_2, noise: 0.002, initial: 8, steps: 36}
  - {name: gentle_3, noise: 0.3, initial: 12, steps: 48}
  - {name: bowl_8, noise: 0.2, initial: 20, steps: 60}
  - {name: limit_2, noise: 0.02, initial: 8, steps: 36}
  - {name: two_limits_4, noise: 0.05, initial: 12, steps: 48}
  - {name: steep_limit_3, noise: 0.01, initial: 12, steps: 48}
  - {name: two_goals_2, noise: 0.02, initial: 8, steps: 36}
  - {name: three_goals_4, noise: 0.05, initial: 12, steps: 48}
  - {name: goals_and_limit_3, noise: 0.02, initial: 12, steps: 48}
  - {name: suzuki, noise: 0, initial: 10, steps: 90}
  - {name: deoxyfluorination, noise: 0, initial: 10, steps: 90}
  - {name: arylation, noise: 0, initial: 10, steps: 90}
methods:
  - {name: outcomes count, use: phidro}
  - {name: answer counts, use: phidro, choose_context: true}
initial: 10
steps: 90
divergence: chi2
radius: 0.5
seeds: 64
refit_every: 3
