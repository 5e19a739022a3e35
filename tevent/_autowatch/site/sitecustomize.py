"""Python imports this as it starts, in each process of `tevent run`."""

import os
import sys

sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]
try:
    from tevent._autowatch import install
except Exception as error:  # the command has started some other Python
    if "TEVENT_RUN_UNTRAINED" not in os.environ:
        sys.stderr.write(f"tevent: nothing is recorded under {sys.executable}: {error}\n")
else:
    install()

# The installation may have a module of this name too.
_this = sys.modules.pop(__name__)
try:
    import sitecustomize  # noqa: F401
except ImportError as error:
    if error.name != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, _this)
