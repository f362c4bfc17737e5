"""A campaign kept in files: a YAML study, a table of experiments, and what the command line prints about them."""

from phidro.campaign.study_file import Study

__all__ = ["Study"]
