"""The scripts behind every published figure. Run each from the checkout, as python -m benchmarks.NAME."""
