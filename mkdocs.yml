site_name: phidro
site_description: Distributionally robust Bayesian optimization with φ-divergences
theme:
  name: material
  font: false
  features: [content.code.copy]
nav:
  - Getting started: index.md
  - The method: method.md
  - Choosing a divergence and a radius: radius.md
  - The optimizer: optimizer.md
  - Intervals: intervals.md
  - Campaigns: campaigns.md
  - BoTorch and Ax: botorch-and-ax.md
  - Experimental design: design.md
  - Measurements of design: design-measurements.md
  - The suite: suite.md
  - Benchmarks: benchmarks.md
  - Baselines: baselines.md
  - Running benchmarks: runner.md
  - Performance: performance.md
  - The regret bound: theory.md
  - API reference: api.md
  - Citing: citing.md
  - Contributing: contributing.md
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            heading_level: 3
            merge_init_into_class: true
            members_order: source
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
