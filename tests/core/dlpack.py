"""DLPack capsules built by hand, so that any field can be wrong."""

import ctypes as c

new_capsule = c.PYFUNCTYPE(c.py_object, c.c_void_p, c.c_char_p, c.c_void_p)(
    ("PyCapsule_New", c.pythonapi)
)


class Tensor(c.Structure):
    _fields_ = (
        ("data", c.c_void_p),
        ("device_type", c.c_int32),
        ("device_id", c.c_int32),
        ("ndim", c.c_int32),
        ("code", c.c_uint8),
        ("bits", c.c_uint8),
        ("lanes", c.c_uint16),
        ("shape", c.POINTER(c.c_int64)),
        ("strides", c.POINTER(c.c_int64)),
        ("byte_offset", c.c_uint64),
    )


class Legacy(c.Structure):
    _fields_ = (("tensor", Tensor), ("context", c.c_void_p), ("deleter", c.c_void_p))


class Versioned(c.Structure):
    _fields_ = (
        ("major", c.c_uint32),
        ("minor", c.c_uint32),
        ("context", c.c_void_p),
        ("deleter", c.c_void_p),
        ("flags", c.c_uint64),
        ("tensor", Tensor),
    )


class HandBuilt:
    """Exports `values` as flat float32, unless `fields` say otherwise. It owns all that its
    capsule points at, so it must outlive the capsule's use."""

    def __init__(self, values, versioned, name=None, major=1, **fields):
        fields = {"data": values.ctypes.data, "shape": [values.size], "strides": None} | fields
        defaults = {"device_type": 1, "code": 2, "bits": 32, "lanes": 1}
        fields = defaults | {"ndim": len(fields["shape"] or ())} | fields
        for key in ("shape", "strides"):
            if fields[key] is not None:
                fields[key] = (c.c_int64 * len(fields[key]))(*fields[key])
        tensor = Tensor(**fields)
        self.values = values
        self.managed = Versioned(major=major, tensor=tensor) if versioned else Legacy(tensor)
        self.name = name or (b"dltensor_versioned" if versioned else b"dltensor")

    def __dlpack__(self, **options):
        return new_capsule(c.addressof(self.managed), self.name, None)
