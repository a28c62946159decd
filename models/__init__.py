"""Plain Flax models."""
