"""Cutting a model into stages, and running them on a schedule."""
