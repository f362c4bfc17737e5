"""Nested Monte Carlo estimates of the criteria, with bounds on their bias."""
