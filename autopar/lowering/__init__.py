"""From a placed Program to jitted code."""
