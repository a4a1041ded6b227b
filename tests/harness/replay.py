"""A CUDA graph, or on the CPU a recording of PyTorch's operations that is as strict as one."""

import contextlib

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__"}
_FROM_THE_HOST = {"tensor", "as_tensor", "new_tensor", "from_numpy"}
_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = {"index", "index_put", "index_put_"}  # data-dependent only with a mask


class _NoHost(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        assert name not in _READS | _FROM_THE_HOST, f"a graph cannot capture {name}"
        return function(*args, **kwargs or {})


class Recording(TorchDispatchMode):
    """Unlike a capture it also runs what it records, so all ranks must record together."""

    def __init__(self):
        super().__init__()
        self.steps = []

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or each rank takes seconds to import it

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        if operator.namespace == "aten":  # inference mode hands composite operators over whole
            with self:
                if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if name in _INDEXING:
            waits = any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in args[1])
        else:
            waits = _DATA_DEPENDENT & set(operator.tags) or name.startswith(("lift", "masked_sc"))
        assert not waits, f"a graph cannot capture {operator}"
        result = operator(*args, **kwargs)
        if not operator.is_view:
            self.steps.append((operator, args, kwargs, result))
        return result

    @torch.inference_mode()
    def replay(self):
        for operator, args, kwargs, recorded in self.steps:
            result = operator(*args, **kwargs)
            if operator.namespace == "c10d":
                result.wait()
            elif "empty" not in operator.__name__:
                for old, new in zip(tree_leaves(recorded), tree_leaves(result), strict=True):
                    old.copy_(new)

    def bytes_sent(self):
        return sum(args[1].nbytes for op, args, *_ in self.steps if op.namespace == "c10d")


@contextlib.contextmanager
def as_if_captured(exchange):
    """The collective transport's calls of fixed capacity, run at once."""
    exchange._backend.always_fixed = True
    try:
        yield
    finally:
        exchange._backend.always_fixed = False


def capture(exchange, action):
    """Something with `replay()`. It fails if `action` waits for the device."""
    if exchange.device.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            action()
        return graph
    with as_if_captured(exchange), _NoHost(), Recording() as recording:
        action()
    return recording
