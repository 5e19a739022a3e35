"""The parts that `Hook` is made of."""
