"""A run's folder on any fsspec filesystem: paths, retries, and safe ways to place a file."""
