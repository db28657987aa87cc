"""Moving tensors to a device without waiting for it."""

from typing import Any

import torch


def send(value: Any, device: torch.device) -> Any:
    """Copy to the device; non-blocking on CUDA only, since MPS may read memory that was reused."""
    if isinstance(value, dict):
        return {key: send(tensor, device) for key, tensor in value.items()}
    return value.to(device, non_blocking=device.type == "cuda")
