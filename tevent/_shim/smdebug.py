"""Found in smdebug's place, and replaces itself with tevent."""

import sys

import tevent

sys.modules[__name__] = tevent
tevent.compat.install()
