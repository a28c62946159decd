"""The traced form of a function, and rewrites of it."""
