# The half of the suite that is reported. No default was chosen on it.
problems:
  - {name: draw_3, noise: 0.02, initial: 12, steps: 48}
  - {name: draw_6, noise: 0.02, initial: 18, steps: 60}
  - {name: peaks_2, noise: 0.02, initial: 8, steps: 36}
  - {name: peaks_4, noise: 0.02, initial: 12, steps: 48}
  - {name: kink_1, noise: 0, initial: 6, steps: 24}
  - {name: kink_4, noise: 0.02, initial: 12, steps: 48}
  - {name: cliff_2, noise: 0.02, initial: 8, steps: 36}
  - {name: cliff_4, noise: 0.02, initial: 12, steps: 48}
  - {name: edge_2, noise: 0.02, initial: 8, steps: 36}
  - {name: edge_7, noise: 0.02, initial: 18, steps: 60}
  - {name: rare_highs_2, noise: 0.02, initial: 8, steps: 36}
  - {name: rare_lows_5, noise: 0.002, initial: 14, steps: 48}
  - {name: gentle_2, noise: 0.3, initial: 8, steps: 36}
  - {name: bowl_10, noise: 0.2, initial: 24, steps: 60}
  - {name: limit_4, noise: 0.05, initial: 12, steps: 48}
  - {name: two_limits_3, noise: 0.02, initial: 12, steps: 48}
  - {name: steep_limit_2, noise: 0.01, initial: 8, steps: 36}
  - {name: two_goals_4, noise: 0.05, initial: 12, steps: 48}
  - {name: three_goals_3, noise: 0.02, initial: 12, steps: 48}
  - {name: goals_and_limit_2, noise: 0.02, initial: 8, steps: 36}
  - {name: amination, noise: 0, initial: 10, steps: 90}
  - {name: borylation, noise: 0, initial: 10, steps: 90}
  - {name: amidation, noise: 0, initial: 10, steps: 90}
methods:
  - {name: outcomes count, use: phidro}
  - {name: answer counts, use: phidro, choose_context: true}
initial: 10
steps: 90
divergence: chi2
radius: 0.5
seeds: 64
refit_every: 3
