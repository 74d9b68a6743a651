"""Dataset readers, splits and batching."""
