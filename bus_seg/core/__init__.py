"""Records that all packages share: cases, ground truth, predictions, geometry, boxes and errors."""
