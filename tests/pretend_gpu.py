"""A pytest plugin that finds, on a CPU, the operations that would mix devices on a GPU.

    PYTHONPATH=tests pytest -p pretend_gpu

"auto" then means a GPU, whose tensors are ordinary ones with a mark on their storage.
"""

import sys

import pytest
import torch
from torch._C import _functorch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ridgeline.core import arrays

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
# These take the first tensor's device, wherever the others are.
FOLLOW_FIRST = {"copy_", "new_tensor", "view_as", "expand_as", "reshape_as", "__setitem__"}
UNCHECKED = {"__set__", "_has_compatible_shallow_copy_type", "grad", "backward", "__deepcopy__"}


def storage(tensor):
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()


def on_gpu(tensor):
    return hasattr(storage(tensor), "on_gpu")


def tensors(*values):
    flat = [each for v in tree_leaves(values) for each in (v if isinstance(v, tuple) else [v])]
    return [each for each in flat if isinstance(each, torch.Tensor)]


def marked(result):
    for each in tensors(result):
        storage(each).on_gpu = True
    return result


def moved(tensor, gpu):
    if on_gpu(tensor) == gpu:
        return tensor
    return marked(tensor.clone()) if gpu else tensor.clone()


class PretendGPU(TorchFunctionMode):
    def __init__(self):
        self.faults = set()

    def fault(self, name):
        frame = sys._getframe(2)
        while frame.f_back and "site-packages" in frame.f_code.co_filename:
            frame = frame.f_back
        self.faults.add(f"{frame.f_code.co_filename}:{frame.f_lineno} {name}")

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        given = tensors(args, kwargs)
        if name in ("device", "is_cpu") and given and on_gpu(given[0]):
            return GPU if name == "device" else False
        if name == "cpu":
            return moved(args[0], False)
        if name in ("to", "_parse_to"):
            return self.transfer(func, name, args, kwargs)
        places = [on_gpu(each) for each in given]
        if kwargs.get("device") is not None:
            gpu, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", CPU
            if gpu and kwargs.get("generator") is not None:
                self.fault("a CPU generator")
            result = func(*args, **kwargs)
            return moved(result, gpu) if torch.is_tensor(result) else result
        if not any(places):
            return func(*args, **kwargs)
        if name in ("numpy", "__array__"):
            self.fault(name)
        elif name in FOLLOW_FIRST or name == "__getitem__":
            if not places[0] and name.endswith("item__") and any(map(on_gpu, tensors(args[1]))):
                self.fault(name)
            return marked(func(*args, **kwargs)) if places[0] else func(*args, **kwargs)
        elif name not in UNCHECKED and any(t.ndim and not on_gpu(t) for t in given):
            self.fault(name)
        return marked(func(*args, **kwargs))

    def transfer(self, func, name, args, kwargs):
        def place(value):
            if isinstance(value, torch.Tensor):
                return on_gpu(value)
            return "cuda" in str(value) if isinstance(value, str | torch.device) else None

        def plain(value):
            return CPU if isinstance(value, str | torch.device) else value

        asked = [place(v) for v in (*args[name == "to" :], *kwargs.values())]
        gpu = next((each for each in asked if each is not None), None)
        result = func(*map(plain, args), **{key: plain(v) for key, v in kwargs.items()})
        if name == "_parse_to":
            return (GPU, *result[1:]) if gpu else result
        return moved(result, on_gpu(args[0]) if gpu is None else gpu)


@pytest.fixture(autouse=True, scope="session")
def pretend_gpu():
    real = arrays.resolve_device

    def resolve(device):
        return GPU if str(device) in ("auto", str(GPU)) else real(device)

    with pytest.MonkeyPatch.context() as patch, PretendGPU() as mode:
        for name, module in list(sys.modules.items()):
            if name.startswith("ridgeline.") and vars(module).get("resolve_device") is real:
                patch.setattr(module, "resolve_device", resolve)
        yield mode


@pytest.fixture(autouse=True)
def no_mixed_devices(pretend_gpu):
    yield
    faults, pretend_gpu.faults = sorted(pretend_gpu.faults), set()
    assert not faults, "\n".join(faults)
