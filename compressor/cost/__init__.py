"""Cost models (MACs, parameters, latency) and projection onto a budget."""
