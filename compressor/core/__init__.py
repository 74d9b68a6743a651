"""Settings, model metadata and process-level utilities that every other package may use."""
