"""The trainer of a pipeline."""
