"""The Llama family, in NNX."""
