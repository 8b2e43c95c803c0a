"""Copies records and runs to MLflow, reads them back, and serves MLflow's UI. No other package imports MLflow."""
