def watch() -> None:
    """Lasts as long as the process, and costs nothing until a SystemExit is raised."""

def is_failure() -> bool:
    """Whether a SystemExit is ending the process, with a status other than 0."""
