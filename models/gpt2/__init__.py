"""GPT-2, in Linen."""
