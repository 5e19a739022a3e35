"""The Parquet of a run: how its files are laid out, sealed and opened."""
