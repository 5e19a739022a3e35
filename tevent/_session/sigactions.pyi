class Action:
    """What a signal does at this moment, taps aside."""

    def __init__(self, number: int) -> None: ...
    @property
    def address(self) -> int:
        """Of the native function, or the value of SIG_DFL or SIG_IGN."""

    def restore(self) -> None: ...

def tap(number: int) -> None:
    """Counts the signal before its handler runs, until that is replaced. Without one, nothing."""

def untap(number: int) -> None: ...
def arrivals() -> int:
    """A count that changes whenever a tapped signal comes."""

def last_arrival() -> int:
    """The number of the latest one."""

def was_passed_on(number: int) -> bool:
    """Whether the signal's latest arrival came by way of a native handler that was set later."""
