"""Meshes, placements and the routes between them."""
