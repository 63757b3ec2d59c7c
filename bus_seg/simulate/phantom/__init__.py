"""Simulated B-mode breast images."""

from bus_seg.simulate.phantom.write import write_lexicon, write_phantoms

__all__ = ["write_lexicon", "write_phantoms"]
