"""Policies that are trained beforehand, so that each decision is quick."""
