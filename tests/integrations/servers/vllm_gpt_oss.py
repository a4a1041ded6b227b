"""vLLM's own gpt-oss on a CPU rank. Its attention needs a GPU, so only the blocks can run."""

import json
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch
from vllm.config import ModelConfig
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config
from vllm.model_executor.models import ModelRegistry, gpt_oss
from vllm.utils.torch_utils import set_default_torch_dtype


def build(config, settings):
    """`config` is the `VllmConfig` in force, and `settings` a checkpoint's config.json."""
    ModelRegistry.register_model("GptOssForCausalLM", gpt_oss.GptOssForCausalLM)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(settings))
        config.model_config = ModelConfig(folder, skip_tokenizer_init=True, max_model_len=8)
    config.quant_config = GptOssMxfp4Config() if "quantization_config" in settings else None
    config.compilation_config.static_forward_context.clear()
    without_attention = patch.object(
        gpt_oss.OAIAttention, "_build_attention", lambda *_, **__: None
    )
    with without_attention, set_default_torch_dtype(torch.bfloat16):
        return gpt_oss.GptOssForCausalLM(vllm_config=config)
