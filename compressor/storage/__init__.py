"""The run directory, checkpoints, storage formats and migrations."""
