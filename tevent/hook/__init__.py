"""The framework-neutral hook: a session, with rules, stops, captures and export listening to it."""

from tevent.hook._hook import Hook

__all__ = ["Hook"]
