"""Quantises a real language model, checks each layer, and generates text with the result."""
