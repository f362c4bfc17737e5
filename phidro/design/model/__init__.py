"""A user's prior and likelihood, checked and in the form that the estimators need."""
