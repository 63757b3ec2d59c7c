"""Hydra config groups, installed as `bus_seg.conf`."""
