"""One sharding declaration per primitive."""
