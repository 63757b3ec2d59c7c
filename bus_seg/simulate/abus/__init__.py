"""Simulated ABUS volumes. The results in experiments/abus depend on every constant here."""
