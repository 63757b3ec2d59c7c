"""Readers and writers of annotation formats, and the selection of ground truth among annotation files."""
