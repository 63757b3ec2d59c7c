"""Simulated scans with exact masks, for demos and tests. They say nothing about clinical accuracy."""
