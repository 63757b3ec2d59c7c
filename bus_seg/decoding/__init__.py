"""Decoding of network outputs to a `Prediction`, without torch."""
