"""Styles: named sets of pins for a module."""
