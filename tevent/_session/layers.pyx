"""Takes a layer's inputs and outputs. It is compiled since it runs right after the layer has pushed
the interpreter out of the caches, where each Python call costs microseconds."""

cimport cython

from tevent._session.nested import leaves_of_type


cdef int add_leaves(list leaves, value, kind) except -1:
    """As `leaves_of_type`, which it calls for what is unusual."""
    if type(value) is tuple:
        for child in <tuple>value:
            add_leaves(leaves, child, kind)
    elif type(value) is kind:
        leaves.append(value)
    elif not (value is None or type(value) is bool or type(value) is int or type(value) is float):
        leaves += leaves_of_type(value, kind)
    return 0


cpdef record_layer(session, plan, str prefix, str kind, nested):
    """See `Session.record_layer`."""
    cdef list tensors = [], requests
    cdef dict counts = session.layer_counts, known = plan.layer_requests, on_host = plan.on_host
    cdef Py_ssize_t index = counts.get(prefix, 0)
    sink = session.sink
    add_leaves(tensors, nested, sink.tensor_types)
    counts[prefix] = index + len(tensors)
    requests = known.setdefault((prefix, kind), [])
    for tensor in tensors:
        while len(requests) <= index:
            place = len(requests)  # another thread may fill it meanwhile
            requests[place : place + 1] = [plan.request(f"{prefix}_{place}", kind)]
        request, index = requests[index], index + 1
        if request is None:
            continue
        if kind == "output" and request.loss:
            session.has_new_loss = True
        lender, recorder = sink.lender, sink.recorder
        if lender is not None and recorder is not None and not sink.attempt.shards_only:
            try:
                if (scheduler := sink.scheduler) is not None and scheduler.launcher.record(request, tensor):
                    continue
                if (view := lender.view(tensor)) is not None:
                    recorder.record(on_host.get(request, request), view)
                    continue
            except Exception as error:
                sink.skip(request.name, error)
                continue
            if type(tensor) is sink.tensor_types:  # a subclass may need the framework's own way
                sink._record(request, tensor, None)
                continue
        sink.record(request, tensor)


@cython.final
cdef class LayerCallback:
    """Records one side of a layer in an ordinary training step, and else calls `otherwise`.

    It is called with the layer's arguments, and with its keyword arguments or its result.

    Args:
        session: The hook's session.
        prefix: Such as `fc1_input`.
        kind: `"input"` or `"output"`.
        has_gradients: Whether a backward pass can follow what runs now.
        backward_pass: Gives the number of the running backward pass, or -1.
        otherwise: Takes the same arguments.

    Attributes:
        has_more_to_do: Whether a due step always goes to `otherwise`.
    """

    cdef object session, clock, has_gradients, backward_pass, otherwise
    cdef str prefix, kind
    cdef bint is_input
    cdef public bint has_more_to_do

    def __init__(self, session, str prefix, str kind, has_gradients, backward_pass, otherwise):
        self.session, self.clock, self.prefix, self.kind = session, session.clock, prefix, kind
        self.has_gradients, self.backward_pass, self.otherwise = has_gradients, backward_pass, otherwise
        self.is_input = kind == "input"

    def __call__(self, args, rest):
        clock = self.clock
        if clock.calls_missed or clock.is_aside or not self.has_gradients():
            return self.otherwise(args, rest)
        plan = self.session.plan
        if plan is None and (self.is_input or not self.session.planner.gives_loss(self.prefix)):
            return None
        is_between_steps = clock.is_between_steps
        if plan is None or self.has_more_to_do or self.backward_pass() != -1 or is_between_steps and is_between_steps():
            return self.otherwise(args, rest)
        if self.is_input:
            rest = (args, tuple(rest.values())) if rest else args
        record_layer(self.session, plan, self.prefix, self.kind, rest)
