"""How compiled code names a Python object to an operator. A number would be compiled in, once for each."""

from typing import Generic, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

Named = TypeVar("Named")


class Handles(Generic[Named]):
    def __init__(self) -> None:
        self._by_address: WeakValueDictionary[int, Named] = WeakValueDictionary()

    def new(self, named: Named) -> Tensor:
        with torch.inference_mode(False):
            handle = torch.zeros(1, device="cpu")
        self._by_address[handle.data_ptr()] = named
        return handle

    def find(self, handle: Tensor) -> Named | None:
        return self._by_address.get(handle.data_ptr())
