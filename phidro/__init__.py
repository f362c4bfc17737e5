"""Distributionally robust Bayesian optimization with φ-divergences."""
