"""The stages of a run, and the Python API."""
