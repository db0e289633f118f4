"""Precision as a property of the linear layers, applied from outside the model. docs/quantization.md is the manual."""
