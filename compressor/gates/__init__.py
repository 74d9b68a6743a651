"""Gated execution of a network, and the methods that learn the gates."""
