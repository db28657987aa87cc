"""Quicker ways to compute on a CPU what torch computes. kernel_choice.py picks among them."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional

from early_late.dropout.layers import drop

# Beyond this many pairs of positions, torch's attention is as quick and needs less memory.
MAX_ATTENTION_PAIRS = 256 * 256
VECTOR_LENGTH = 16

torch_dropout, torch_attention = functional.dropout, functional.scaled_dot_product_attention


@contextmanager
def our_dropout_and_attention() -> Iterator[None]:
    """Layers look these two functions up at every call, so the model itself stays as it is."""
    with patch.multiple(functional, dropout=dropout, scaled_dot_product_attention=attention):
        yield


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """torch's own spends longer on its random numbers than a small model on its products."""
    if not (training and 0 < p < 1 and _is_plain(input)):
        return torch_dropout(input, p, training, inplace)
    return input.copy_(drop(input, p)) if inplace else drop(input, p)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Two plain products. torch's fused kernel is slow on short sequences, and cannot drop."""
    suits_us = _is_plain(query) and not enable_gqa and not (is_causal and attn_mask is not None)
    if not suits_us or (dropout_p == 0 and query.shape[-2] * key.shape[-2] > MAX_ATTENTION_PAIRS):
        return torch_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = (query.contiguous() * scale) @ key.contiguous().mT
    if is_causal:
        scores = scores + scores.new_full(scores.shape[-2:], -math.inf).triu(1)
    if attn_mask is None:
        return dropout(_softmax(scores), dropout_p) @ value.contiguous()
    bias = attn_mask if attn_mask.is_floating_point() else torch.where(attn_mask, 0, -math.inf)
    sees_nothing = bias.isneginf().all(-1, keepdim=True)  # torch gives zeros there, not NaN
    weights = _softmax(scores + bias.masked_fill(sees_nothing, 0))
    return (dropout(weights, dropout_p) @ value.contiguous()).masked_fill(sees_nothing, 0)


def _softmax(scores: Tensor) -> Tensor:
    """torch takes ten times as long over rows that are shorter than the CPU's vectors."""
    keys = scores.shape[-1]
    if keys >= VECTOR_LENGTH:
        return scores.softmax(-1)
    padded = functional.pad(scores, (0, VECTOR_LENGTH - keys), value=-math.inf)
    return padded.softmax(-1)[..., :keys].contiguous()


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and tensor.is_cpu and tensor.dtype in (torch.float32, torch.bfloat16)


@contextmanager
def channels_last(model: nn.Module) -> Iterator[None]:
    """For the activations alone. Weights, optimizer and checkpoints keep their layout."""

    def convert(_: nn.Module, inputs: tuple) -> tuple:
        return (inputs[0].to(memory_format=torch.channels_last), *inputs[1:])

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d):
                hooks.enter_context(layer.register_forward_pre_hook(convert))
        yield


@contextmanager
def onednn_products() -> Iterator[None]:
    """Allowing bf16 is the one public switch that sends fp32 matrix products to oneDNN.

    Without AMX they stay in fp32. A trial on the real model makes sure of that before any use.
    """
    matmul = cast(Any, torch.backends.mkldnn).matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        yield
    finally:
        matmul.fp32_precision = before


def has_idle_avx512() -> bool:
    """True of AMD's Zen 4 and later, where torch's default BLAS runs at half the core's width."""
    capabilities: dict = getattr(torch.cpu, "get_capabilities", dict)()
    return bool(capabilities.get("avx512_bf16") and not capabilities.get("amx_bf16"))
