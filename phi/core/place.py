"""Where data lives: a backend is a kind of device, and a place is one device."""

import functools
import re
from enum import StrEnum
from typing import Annotated, Any

import torch
from pydantic import AfterValidator, GetCoreSchemaHandler

from phi.core.errors import InvalidArgumentError, unknown
from phi.core.flags import EMULATE_GPU


class Backend(StrEnum):
    """A kind of device. `Backend(x)` takes a name in any letter case, "cuda", or a `torch.device`."""

    CPU = "CPU"
    GPU = "GPU"
    ALL_BACKEND = "ALL_BACKEND"
    UNDEFINED = "UNDEFINED"

    @classmethod
    def _missing_(cls, value: object) -> "Backend":
        name = (value.type if isinstance(value, torch.device) else str(value)).strip().upper()
        found = cls.__members__.get("GPU" if name == "CUDA" else name)
        if found is None:
            raise InvalidArgumentError(unknown("backend", value, cls.__members__))
        return found


class Place(str):
    """One device, as "cpu" or "gpu:N". Also takes "cuda:N", a `torch.device`, and "gpu" for the current GPU."""

    __slots__ = ()

    def __new__(cls, place: str | torch.device) -> "Place":
        if isinstance(place, Place):
            return place
        match = re.fullmatch(r"(cpu|gpu|cuda)(?:\s*:\s*([0-9]{1,4}))?", str(place).strip().lower())
        if match is None:
            raise InvalidArgumentError(f"unknown place {str(place)!r:.100}; expected 'cpu', 'gpu:N' or 'cuda:N'")
        kind, index = match.groups()
        if kind == "cpu":
            return super().__new__(cls, "cpu")
        if index is None:
            index = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        return super().__new__(cls, f"gpu:{int(index)}")

    @classmethod
    def __get_pydantic_core_schema__(cls, _: object, handler: GetCoreSchemaHandler) -> Any:
        """So that an op's attribute may be annotated `Place`."""
        return handler.generate_schema(Annotated[Any, AfterValidator(lambda place: cls(place))])

    @property
    def backend(self) -> Backend:
        return Backend.CPU if self == "cpu" else Backend.GPU

    @property
    def device(self) -> torch.device:
        """The torch device that holds this place's memory."""
        return torch.device("cpu") if self == "cpu" or EMULATE_GPU else torch.device("cuda", int(self[4:]))


class OtherPlace(Place):
    """A device for which phi has no loops, such as "mps:0"."""

    __slots__ = ()

    def __new__(cls, place: str | torch.device) -> "OtherPlace":
        return str.__new__(cls, place)

    @property
    def backend(self) -> Backend:
        return Backend.UNDEFINED

    @property
    def device(self) -> torch.device:
        return torch.device(self)


HOST = Place("cpu")
_FIRST_GPU = Place("gpu:0")


@functools.cache
def place_of_device(device: torch.device) -> Place:
    """For a tensor's own device, which always has its index."""
    return Place(device)


def place_of(tensor: torch.Tensor) -> Place:
    if EMULATE_GPU:
        return _FIRST_GPU
    return place_of_device(tensor.device)
