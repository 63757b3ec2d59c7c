"""Cleaning and resizing of one image, without torch."""
