"""tevent's public names, divided among the environments that can import them."""

import importlib
import inspect
import math
from pathlib import Path

import tevent

OWN_ENVIRONMENT = ("mxnet", "mindspore")
"""These frameworks need an older NumPy. The main environment checks everything else."""


def environment_of(module):
    return next((part for part in module.split(".")[1:2] if part in OWN_ENVIRONMENT), "main")


def public_modules(environment, depth=math.inf):
    root = Path(tevent.__file__).parent
    for file in sorted(root.rglob("*.py")):
        parts = ["tevent", *file.relative_to(root).with_suffix("").parts]
        name = ".".join(parts).removesuffix(".__init__")
        if "._" not in name and environment_of(name) == environment and name.count(".") <= depth:
            yield importlib.import_module(name)


def _is_ours(thing):
    return (getattr(thing, "__module__", None) or "").partition(".")[0] == "tevent"


def _exported(module):
    defined = (n for n, v in vars(module).items() if getattr(v, "__module__", 0) == module.__name__)
    return getattr(module, "__all__", None) or [name for name in defined if name[0] != "_"]


def _members(kind):
    """Its public methods and properties, unless another library's base class defines them."""
    foreign = [base for base in kind.__mro__ if not _is_ours(base)]
    for name in dir(kind):
        if name[0] != "_" and not any(name in vars(base) for base in foreign):
            member = inspect.getattr_static(kind, name)
            function = getattr(member, "fget", None) or getattr(member, "func", member)
            if isinstance(member, classmethod | staticmethod):
                function = member.__func__
            if inspect.isfunction(function):
                yield name, function


def public_names(environment, depth=math.inf):
    """Pairs of a dotted name and a class or function. A property gives its getter."""
    for module in public_modules(environment, depth):
        for name in _exported(module):
            thing = getattr(module, name)
            if _is_ours(thing) and (inspect.isclass(thing) or inspect.isroutine(thing)):
                yield f"{module.__name__}.{name}", thing
                for member, function in _members(thing) if inspect.isclass(thing) else ():
                    yield f"{module.__name__}.{name}.{member}", function


def parameters_of(thing):
    """Without `self` and `cls`. A class that inherits a foreign constructor has none."""
    if inspect.isclass(thing):
        if not _is_ours(thing.__init__):
            return []
        thing = thing.__init__
    found = inspect.signature(thing).parameters.values()
    return [parameter for parameter in found if parameter.name not in ("self", "cls")]
