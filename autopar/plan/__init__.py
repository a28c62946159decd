"""From pins to a placed Program, and the Plan that reports it."""
