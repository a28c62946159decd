"""SPMD auto-parallel training for JAX."""
