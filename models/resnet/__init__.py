"""A ResNet with BatchNorm, in NNX."""
