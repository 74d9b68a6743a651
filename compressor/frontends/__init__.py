"""Model loaders, one for each source library or file format."""
