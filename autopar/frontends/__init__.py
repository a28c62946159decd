"""NNX and Linen models as pure functions."""
