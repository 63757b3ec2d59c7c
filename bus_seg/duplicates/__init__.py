"""Finds near-duplicate scans by their speckle."""
