"""Reads what smdebug wrote, with neither smdebug nor protobuf, and converts it to a run."""
