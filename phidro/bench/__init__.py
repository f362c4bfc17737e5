"""Benchmark problems, methods, the runner and its report."""

from phidro.bench.config import Config, load_config
from phidro.bench.problems import Problem
from phidro.bench.report import Report, write_report
from phidro.bench.runner import run_config

__all__ = ["Config", "Problem", "Report", "load_config", "run_config", "write_report"]
