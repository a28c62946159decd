"""Costs, and the search for a plan."""
