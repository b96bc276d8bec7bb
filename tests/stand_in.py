"""A stand-in for an Apple GPU. It computes on the CPU, and fails where the card would.

A tensor is on the card if its storage is marked, so views, parameters and gradients follow by themselves. It cannot
check what only CUDA does, such as streams, graphs, cuDNN and NCCL, nor any speed.
"""

import re
import sys
import threading
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from actorlearner.algorithms import Algorithm
from actorlearner.envs.tensor.batch import TensorBatch

CARD = torch.device("mps:0")
READS = {"item", "tolist", "cpu", "__bool__", "__float__", "__int__", "__index__", "nonzero", "masked_select", "equal"}
MAY_MIX = {"copy_", "to", "type_as", "_has_compatible_shallow_copy_type", "data", "__deepcopy__", "_foreach_copy_"}
HOT_LOOPS = {"update": Algorithm, "recv": TensorBatch}
ONLY_ON_A_CPU = re.compile(r"mkldnn|_thnn|_local_scalar_dense")  # which a card's dispatcher would not have chosen


class CardError(Exception):
    pass


@cache
def lacking():
    """Returns the operators that torch's own list gives a kernel on the CPU, and none on MPS."""
    text = files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml").read_text()
    entries = {entry.partition("(")[0]: entry for entry in re.sub(r"#.*", "", text).split("- func: ")[1:]}

    def lacks(entry):
        entry += "".join(entries[name] for name in re.findall(r"structured_delegate: (\S+)", entry))
        keys = set(re.findall(r"\w+", " ".join(re.findall(r"(?m)^    ([\w, ]+):", entry))))
        return "CPU" in keys and not any(key == "MPS" or key.startswith("Composite") for key in keys)

    return {name for name, entry in entries.items() if lacks(entry) and not ONLY_ON_A_CPU.search(name)}


def is_on_card(tensor):
    return getattr(tensor.untyped_storage(), "is_on_card", False)


def tensors_in(nested):
    return [each for each in tree_leaves(nested) if isinstance(each, torch.Tensor)]


def marked(nested):
    for tensor in tensors_in(nested):
        if tensor.dtype == torch.float64:
            raise CardError("MPS has no float64")
        tensor.untyped_storage().is_on_card = True
    return nested


def names_a_device(value):
    return isinstance(value, torch.device) or (isinstance(value, str) and value.startswith(("mps", "cpu", "meta")))


def in_a_hot_loop():
    frame = sys._getframe()
    while frame := frame.f_back:
        if (kind := HOT_LOOPS.get(frame.f_code.co_name)) and isinstance(frame.f_locals.get("self"), kind):
            return True
    return False


class Operators(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if (name := function.name().removeprefix("aten::")) in lacking():
            raise CardError(f"MPS lacks {name}")
        return function(*args, **(kwargs or {}))


class Card(TorchFunctionMode):
    def __init__(self, users, may_read):
        super().__init__()
        self.users, self.may_read = users, may_read

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        name = function.__self__.__name__ if name in ("__get__", "__set__") else name
        given = tensors_in((args, kwargs))
        on_card = [each for each in given if is_on_card(each)]
        target = next(filter(names_a_device, [kwargs.get("device"), *args[1:2] * (name == "to")]), None)
        target = target and torch.device(target).type
        if not on_card and target != "mps":
            return function(*args, **kwargs)
        if name in ("device", "is_cpu", "is_mps"):
            return {"device": CARD, "is_cpu": False, "is_mps": True}[name]
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            raise CardError("a tensor on the card is no NumPy array")
        is_mask = name == "__getitem__" and any(each.dtype == torch.bool for each in tensors_in(args[1]))
        if (name in READS or name == "numpy" or is_mask or target == "cpu") and not self.may_read and in_a_hot_loop():
            raise CardError(f"{name} waits for the card in a hot loop")
        if name == "numpy":
            return function(*args, **kwargs).copy()
        self.check_devices(name, args, given)
        if target or name == "cpu":
            return self.moved(function, name, args, kwargs, target == "mps")
        with Operators():
            result = function(*args, **kwargs)
        if name == "copy_" or "pack" in name:
            return result
        self.users.update([threading.current_thread().name] * bool(tensors_in(result)))
        return marked(result)

    @staticmethod
    def check_devices(name, args, given):
        is_index = name in ("__getitem__", "__setitem__", "index_put_") and is_on_card(args[0])
        exempt = tensors_in(args[1]) if is_index else args[1:2] if name in ("gru", "lstm") else []
        others = [each for each in given if each.ndim and not any(each is x for x in exempt)]
        if name not in MAY_MIX and not all(map(is_on_card, others)):
            raise CardError(f"{name} has tensors on the card and on the CPU")

    @staticmethod
    def moved(function, name, args, kwargs, to_card):
        def hosted(value):
            return "cpu" if names_a_device(value) and torch.device(value).type == "mps" else value

        result = function(*map(hosted, args), **{key: hosted(value) for key, value in kwargs.items()})
        if name in ("to", "cpu", "as_tensor") and is_on_card(result) != to_card:
            result = result.clone()
        return marked(result) if to_card else result


class Generator(torch.Generator):
    def __new__(cls, device=None):
        return super().__new__(cls)


@contextmanager
def stand_in(may_read=False):
    """Makes "mps" a device in every thread. Gives the names of the threads that have computed on it."""
    users, start = set(), threading.Thread.run

    def run(thread):
        with Card(users, may_read):
            start(thread)

    with (
        mock.patch.object(torch, "Generator", Generator),
        mock.patch.object(threading.Thread, "run", run),
        Card(users, may_read),
    ):
        yield users
