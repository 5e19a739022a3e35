"""Prints what tevent needs with one extra, for an environment that shares the checkout's build."""

import sys
from importlib.metadata import requires

from packaging.requirements import Requirement

for requirement in map(Requirement, requires("tevent")):
    if not requirement.marker or requirement.marker.evaluate({"extra": sys.argv[1]}):
        print(f"{requirement.name}{requirement.specifier}")
