"""Experiments chosen one after another: the posterior so far, policies and their scores."""
