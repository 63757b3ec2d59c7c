"""Application of trained models: the `Predictor`, its runtimes, exports, and the commands that use them."""
