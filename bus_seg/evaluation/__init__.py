"""Threshold selection, scoring of datasets and saved predictions, and result files."""
