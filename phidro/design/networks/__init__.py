"""Policies that are trained beforehand, so that each decision takes a millisecond or two."""
