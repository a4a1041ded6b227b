"""Makes vLLM's layer set-up choose epmoe: its whole layer, or else its prepare and finalize.

vLLM has no registry of all-to-all backends. MoE layers that exchange tokens are given a backend
name of our own. No test of vLLM's matches that name, so it chooses no expert kernel that assumes
another backend's layout.
"""

import contextlib
import functools
import inspect
import sys
from dataclasses import replace
from typing import Any

import torch
from vllm import envs
from vllm.model_executor.layers.fused_moe import all2all_utils
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEParallelConfig
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.mxfp4 import Mxfp4Config
from vllm.model_executor.layers.quantization.online.requantization import (
    skip_checkpoint_backend_selection,
)

from epmoe.errors import ConfigError
from epmoe.formats import CHANNEL_FP8
from epmoe.integrations.vllm.exchanges import config_of, group_exchange
from epmoe.integrations.vllm.gpt_oss import take_over_gates
from epmoe.integrations.vllm.limits import obstacle
from epmoe.integrations.vllm.methods import method_in_place_of
from epmoe.integrations.vllm.prepare_finalize import EpmoePrepareAndFinalize
from epmoe.integrations.vllm.runner import take_over_runners
from epmoe.integrations.vllm.weights import scheme_of, weight_only_fp8_method

_BACKEND = "epmoe"
_REPLACED = "allgather_reducescatter"


@functools.cache
def install(switch: str) -> None:
    # Compiled graphs differ with the backend, and vLLM keys their cache by this table.
    envs.environment_variables[switch] = lambda: True
    _rename_backend(switch)
    _declare_format()
    _supply_prepare_finalize()
    _supply_method(switch)
    take_over_runners()
    take_over_gates()


def _rename_backend(switch: str) -> None:
    original = FusedMoEParallelConfig.make

    def make(*args: Any, **kwargs: Any) -> FusedMoEParallelConfig:
        made = original(*args, **kwargs)
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        for option in ("enable_elastic_ep", "enable_dbo", "use_ubatching"):
            if getattr(given["vllm_parallel_config"], option):
                raise ConfigError(f"epmoe's vLLM plugin does not support {option}")
        if not made.use_all2all_kernels:
            if made.dp_size > 1 or made.is_sequence_parallel:
                raise ConfigError(
                    f"with {switch}=1, data and sequence parallelism need --enable-expert-parallel"
                )
            return made
        if made.all2all_backend != _REPLACED:
            raise ConfigError(
                f"{switch}=1 takes the place of --all2all-backend={_REPLACED}, but the backend is "
                f"{made.all2all_backend!r}: pass that option, or unset {switch}"
            )
        return replace(made, all2all_backend=_BACKEND)

    FusedMoEParallelConfig.make = staticmethod(make)


def _is_ours(moe: FusedMoEConfig) -> bool:
    return moe.moe_parallel_config.all2all_backend == _BACKEND


def _declare_format() -> None:
    original = FusedMoEConfig.activation_format.fget

    def activation_format(moe: FusedMoEConfig) -> FusedMoEActivationFormat:
        return FusedMoEActivationFormat.PaddedStandard if _is_ours(moe) else original(moe)

    FusedMoEConfig.activation_format = property(activation_format)


def _supply_prepare_finalize() -> None:
    original = all2all_utils.maybe_make_prepare_finalize

    @functools.wraps(original)
    def make(moe: FusedMoEConfig, *args: Any, **kwargs: Any) -> Any:
        if not _is_ours(moe):
            return original(moe, *args, **kwargs)
        given = inspect.signature(original).bind(moe, *args, **kwargs).arguments
        if given.get("use_monolithic"):
            raise ConfigError(
                "epmoe's vLLM plugin cannot feed a monolithic expert kernel, which routes by "
                "itself: choose another with --moe-backend"
            )
        config = config_of(moe, given.get("input_dtype") or moe.in_dtype)
        exchange = group_exchange(config, torch.device(moe.device))
        return EpmoePrepareAndFinalize(exchange, moe.sp_size)

    # vLLM's modules import the function by name.
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.") and vars(module).get("maybe_make_prepare_finalize") is original:
            vars(module)["maybe_make_prepare_finalize"] = make


def _requantizes(quant_config: Any) -> bool:
    return quant_config.online_quantization_config is not None


def _supply_method(switch: str) -> None:
    original = RoutedExperts._get_quant_method

    def choose(
        layer: RoutedExperts, prefix: str, quant_config: Any, moe_config: FusedMoEConfig
    ) -> Any:
        if moe_config.is_lora_enabled:
            raise ConfigError("epmoe's vLLM plugin does not support LoRA")
        scheme = scheme_of(layer)
        reason = scheme.obstacle if scheme else None
        # To learn the kind of weights, vLLM need not have a kernel of its own for them.
        likely = bool(scheme) or isinstance(quant_config, Fp8Config | Mxfp4Config | None)
        if reason is None:
            with skip_checkpoint_backend_selection() if likely else contextlib.nullcontext():
                if scheme and scheme.format is CHANNEL_FP8 and not _requantizes(quant_config):
                    stock = weight_only_fp8_method(layer, scheme)
                else:
                    stock = original(layer, prefix, quant_config, moe_config)
            if (reason := obstacle(layer, stock)) is None:
                return method_in_place_of(stock, layer)
        if not _is_ours(moe_config):
            raise ConfigError(
                f"{switch}=1, but epmoe's layer cannot serve {reason} ({prefix}): "
                f"change that, or unset {switch}"
            )
        layer.epmoe_obstacle = reason
        return original(layer, prefix, quant_config, moe_config) if likely else stock

    RoutedExperts._get_quant_method = choose
