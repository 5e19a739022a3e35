"""Reduces tensors on the accelerator that holds them, and keeps their rows in order."""
