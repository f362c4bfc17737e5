"""Bridges to other libraries. Each needs its optional extra."""
