"""usage: GPURDMA_LIBRARY=build/lib/libgpurdma.so python3 examples-c/share_with_pytorch.py

Shares tensors with PyTorch in both directions, without a copy, through DLPack and ctypes. It uses a GPU
where there is one. Each library works on its own stream there, and the host never waits.
"""

import ctypes
import os
from ctypes import (
    byref,
    c_bool,
    c_char,
    c_char_p,
    c_int32,
    c_size_t,
    c_uint32,
    c_void_p,
    py_object,
    pythonapi,
)
from typing import Any

import torch

library = ctypes.CDLL(os.environ.get("GPURDMA_LIBRARY", "libgpurdma.so.0"))
library.gpurdma_last_error.restype = c_char_p
pythonapi.PyCapsule_GetPointer.restype = c_void_p
pythonapi.PyCapsule_New.restype = py_object

# A capsule keeps the pointer to its name, so these must stay alive.
FRESH, USED = b"dltensor_versioned", b"used_dltensor_versioned"


class ContextInfo(ctypes.Structure):
    """The start of gpurdma_context_info. The library fills in as much as struct_size says."""

    _fields_ = (
        ("struct_size", c_size_t),
        ("device", c_int32),
        ("device_index", c_uint32),
        ("cuda_stream", c_void_p),
        ("device_name", c_char * 32),
    )


def call(name: str, *arguments: Any) -> None:
    if getattr(library, f"gpurdma_{name}")(*arguments):
        raise RuntimeError(library.gpurdma_last_error().decode())


class Bridge:
    """A context, and a scope that owns the tensors on our side."""

    def __init__(self) -> None:
        self.context, self.scope, info = c_void_p(), c_void_p(), ContextInfo(ctypes.sizeof(ContextInfo))
        call("context_create", None, byref(self.context))
        call("scope_create", self.context, byref(self.scope))
        call("context_query", self.context, byref(info))
        self.device = torch.device(info.device_name.decode())
        self.stream = torch.cuda.ExternalStream(info.cuda_stream, self.device) if info.cuda_stream else None

    def close(self) -> None:
        call("scope_destroy", self.scope)
        call("context_destroy", self.context)

    def op(self, name: str, *arguments: Any) -> c_void_p:
        function = getattr(library, f"gpurdma_op_{name}")
        function.restype = c_void_p
        if not (tensor := function(self.scope, *arguments)):
            raise RuntimeError(library.gpurdma_last_error().decode())
        return c_void_p(tensor)

    def from_torch(self, tensor: torch.Tensor) -> c_void_p:
        # Given our stream, PyTorch makes that wait for the work that fills the tensor.
        stream = self.stream.cuda_stream if self.stream else None
        capsule = py_object(tensor.detach().__dlpack__(stream=stream, max_version=(1, 0)))
        ours = self.op("from_dlpack", c_void_p(pythonapi.PyCapsule_GetPointer(capsule, FRESH)))
        pythonapi.PyCapsule_SetName(capsule, USED)  # the deleter is now ours to call
        if self.stream:
            tensor.record_stream(self.stream)
        return ours

    def to_torch(self, tensor: c_void_p) -> torch.Tensor:
        managed = c_void_p()
        call("tensor_to_dlpack", self.scope, tensor, byref(managed))
        if self.stream:
            torch.cuda.current_stream().wait_stream(self.stream)
        return torch.from_dlpack(pythonapi.PyCapsule_New(managed, FRESH, None))

    def end_step(self) -> None:
        """What is freed here is reused on our stream, which must first let PyTorch finish reading it."""
        if self.stream:
            self.stream.wait_stream(torch.cuda.current_stream())
        call("scope_reset", self.scope)


def step(bridge: Bridge, scale: float) -> None:
    x, bias = torch.zeros(1024, 512, device=bridge.device), torch.rand(512, device=bridge.device)
    if bridge.stream:
        torch.cuda._sleep(200_000_000)  # PyTorch's stream lags, so a wrong order would give wrong values
    x.uniform_(0, scale)

    a, b = bridge.from_torch(x.T[:, :1000]), bridge.from_torch(bias[:, None])
    call("tensor_set_requires_grad", bridge.scope, b, c_bool(True))
    d = bridge.op("mul", bridge.op("add", a, b), a)
    call("tensor_backward", bridge.scope, d, None, 0)

    with torch.cuda.stream(torch.cuda.Stream() if bridge.stream else None):
        result, gradient = bridge.to_torch(d), bridge.to_torch(bridge.op("grad", b))
        torch.testing.assert_close(result.clone(), ((x + bias) * x).T[:, :1000])
        torch.testing.assert_close(gradient[:, 0], x[:1000].sum(0), rtol=1e-5, atol=0)
        assert bridge.to_torch(a).data_ptr() == x.data_ptr()
        assert bridge.to_torch(d).data_ptr() == result.data_ptr()
        bridge.end_step()


def main() -> None:
    bridge = Bridge()
    for scale in (1, 2, 3):
        step(bridge, scale)
    bridge.close()
    print(f"shared tensors with PyTorch on {bridge.device}, without a copy")


if __name__ == "__main__":
    main()
