"""Makes vLLM's layer set-up choose epmoe. vLLM has no registry of all-to-all backends.

Its MoE layers are given a backend name of our own. No test of vLLM's matches that name, so it
chooses no expert kernel that assumes another backend's layout.
"""

import functools
import inspect
import sys
from dataclasses import replace
from typing import Any

import torch
from vllm import envs
from vllm.distributed import get_ep_group
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import all2all_utils
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEParallelConfig
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat

from epmoe.config import MoEConfig
from epmoe.errors import ConfigError
from epmoe.exchange import Exchange
from epmoe.integrations.vllm.prepare_finalize import EpmoePrepareAndFinalize

_BACKEND = "epmoe"
_REPLACED = "allgather_reducescatter"
_TIMEOUT = 300.0  # a server's ranks drift apart by minutes while they compile

_log = init_logger("vllm.epmoe")  # vLLM prints only the loggers under its own


@functools.cache
def install(switch: str) -> None:
    # Compiled graphs differ with the backend, and vLLM keys their cache by this table.
    envs.environment_variables[switch] = lambda: True
    _rename_backend(switch)
    _declare_format()
    _supply_prepare_finalize()


def _rename_backend(switch: str) -> None:
    original = FusedMoEParallelConfig.make

    def make(*args: Any, **kwargs: Any) -> FusedMoEParallelConfig:
        made = original(*args, **kwargs)
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        if not made.use_all2all_kernels:
            raise ConfigError(
                f"{switch}=1, but this MoE layer exchanges no tokens: "
                "pass --enable-expert-parallel and a --data-parallel-size above 1"
            )
        if made.all2all_backend != _REPLACED:
            raise ConfigError(
                f"{switch}=1 takes the place of --all2all-backend={_REPLACED}, but the backend is "
                f"{made.all2all_backend!r}: pass that option, or unset {switch}"
            )
        for option in ("enable_elastic_ep", "enable_dbo", "use_ubatching"):
            if getattr(given["vllm_parallel_config"], option):
                raise ConfigError(f"epmoe's vLLM plugin does not support {option}")
        return replace(made, all2all_backend=_BACKEND)

    FusedMoEParallelConfig.make = staticmethod(make)


def _is_ours(moe: FusedMoEConfig) -> bool:
    return moe.moe_parallel_config.all2all_backend == _BACKEND


def _declare_format() -> None:
    original = FusedMoEConfig.activation_format.fget

    def activation_format(moe: FusedMoEConfig) -> FusedMoEActivationFormat:
        if not _is_ours(moe):
            return original(moe)
        if moe.is_lora_enabled:
            raise ConfigError("epmoe's vLLM plugin does not support LoRA")
        return FusedMoEActivationFormat.PaddedStandard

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
        config = MoEConfig(
            num_experts=moe.num_experts,
            top_k=moe.experts_per_token,
            hidden=moe.hidden_dim,
            max_tokens=-(-moe.max_num_tokens // moe.sp_size),
            dtype=given.get("input_dtype") or moe.in_dtype,
        )
        exchange = _shared_exchange(config, get_ep_group().cpu_group, torch.device(moe.device))
        return EpmoePrepareAndFinalize(exchange, moe.sp_size)

    # vLLM's modules import the function by name.
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.") and vars(module).get("maybe_make_prepare_finalize") is original:
            vars(module)["maybe_make_prepare_finalize"] = make


@functools.cache
def _shared_exchange(
    config: MoEConfig, group: torch.distributed.ProcessGroup, device: torch.device
) -> Exchange:
    """One for all layers of a shape, open for as long as the process lives."""
    exchange = Exchange(config, group=group, device=device, timeout=_TIMEOUT)
    _log.info("epmoe exchanges tokens on its %s transport: %s", exchange.transport, config)
    if exchange.transport == "collective":
        _log.warning("That transport waits on the host in each call: it needs --enforce-eager")
    return exchange
