"""Host memory that a GPU can read. PyTorch's own is rounded up to a power of two, and never given back."""

import mmap
import weakref
from contextlib import suppress

import torch
from torch import Tensor


def pinned_copy(tensor: Tensor, device: torch.device) -> Tensor:
    pages = mmap.mmap(-1, tensor.nbytes)  # whole ones, which nothing else shares
    copy = torch.frombuffer(pages, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)
    with torch.cuda.device(device):
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(copy.data_ptr(), copy.nbytes, 0))
    weakref.finalize(copy.untyped_storage(), _unpin, copy.data_ptr(), pages, device)
    return copy


def _unpin(address: int, pages: mmap.mmap, device: torch.device) -> None:
    """Holding `pages` keeps them mapped until a running pass has read them."""
    with suppress(RuntimeError), torch.cuda.device(device):  # the device may have failed
        torch.cuda.current_stream().synchronize()
        torch.cuda.cudart().cudaHostUnregister(address)
