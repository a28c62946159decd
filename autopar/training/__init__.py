"""parallelize and the Trainer."""
