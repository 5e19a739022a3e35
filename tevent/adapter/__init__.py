"""What an adapter may use."""
