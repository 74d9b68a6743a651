"""The captured ATen graph as a trainable module, and exact passes on it."""
