"""Quantises a checkpoint's experts with compressed-tensors' own code."""

import os
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

if not os.environ.get("CI"):
    pytest.importorskip("compressed_tensors")

from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams

ROUTED, SHARED = r"re:.*\.experts\.", r"re:.*\.shared_experts\."


def scheme(preset, target, **weights):
    chosen = preset_name_to_scheme(preset, [target])
    chosen.weights = type(chosen.weights)(**chosen.weights.model_dump() | weights)
    return chosen


def int4(target):
    return scheme("W4A16", target, group_size=32)


def _linears(weights):
    """A tree of modules with these names: the library quantises `nn.Linear`s, not stacks."""
    root = nn.Module()
    for name, weight in weights.items():
        parent, (*path, last, _) = root, name.split(".")
        for step in path:
            if not hasattr(parent, step):
                parent.add_module(step, nn.Module())
            parent = getattr(parent, step)
        parent.add_module(last, nn.Linear(*weight.shape[::-1], bias=False, dtype=weight.dtype))
    root.load_state_dict(weights)
    return root.requires_grad_(False)


def _calibrate(linear):
    """From the range of each block of weights that shares a scale."""
    (rows, columns), weight = linear.weight_scale.shape, linear.weight
    blocks = weight.view(rows, len(weight) // rows, columns, -1)
    ranges = blocks.amin((1, 3)), blocks.amax((1, 3))
    scales, zeros = calculate_qparams(*ranges, linear.quantization_scheme.weights)
    linear.weight_scale.data.copy_(scales)
    if hasattr(linear, "weight_zero_point"):
        linear.weight_zero_point.data.copy_(zeros)


def compress(weights, *schemes, ignore=(), folder=None):
    """The stored tensors, and the library's dequantised weights. It updates `folder`'s config."""
    model = _linears(weights)
    groups = {f"group_{index}": each for index, each in enumerate(schemes)}
    config = QuantizationConfig(config_groups=groups, ignore=list(ignore))
    apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            _calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    stored = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    if folder:
        compressor.update_config(folder)
    compressor.decompress_model(model)
    return stored, {name: model.get_parameter(name).data for name in weights}


def compress_checkpoint(folder, *schemes, ignore=()):
    """In place. The same model with the library's dequantised weights goes to `folder/plain`."""
    plain = shutil.copytree(folder, folder / "plain", ignore=shutil.ignore_patterns("plain"))
    rest = load_file(plain / "model.safetensors")
    weights = {name: rest.pop(name) for name in list(rest) if re.search(r"experts\.", name)}
    stored, restored = compress(weights, *schemes, ignore=ignore, folder=folder)
    save_file(rest | stored, folder / "model.safetensors", {"format": "pt"})
    rest = {name: tensor.clone() for name, tensor in rest.items()}  # their file is replaced
    save_file(rest | restored, plain / "model.safetensors", {"format": "pt"})


def mxfp4(stack):
    """The codes and the scales of `[E, rows, columns]`, and the weights that they stand for."""
    weights = {"all.weight": stack.flatten(0, 1).to(torch.bfloat16)}
    stored, restored = compress(weights, scheme("MXFP4A16", "Linear"))
    found = stored["all.weight_packed"], stored["all.weight_scale"], restored["all.weight"]
    return [tensor.unflatten(0, stack.shape[:2]) for tensor in found]
