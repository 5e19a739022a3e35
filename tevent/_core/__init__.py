"""Takes a buffer, reduces it, stages its bytes and builds Arrow batches. No I/O, no framework."""
