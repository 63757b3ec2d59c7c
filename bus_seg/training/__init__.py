"""Runs and sweeps."""
