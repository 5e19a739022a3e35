"""One recording: the step clock, the plan of what is due, and the sink that takes tensors."""
