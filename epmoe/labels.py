"""Names for the stages in a profile. They cost next to nothing while nobody is profiling."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch.autograd import profiler

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_NVTX = os.environ.get("EPMOE_NVTX") == "1" and torch.version.cuda is not None


def labelled(stage: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Show calls as `epmoe.<name>` in torch.profiler and, with EPMOE_NVTX=1, as NVTX ranges."""
    label = f"epmoe.{stage.__name__}"

    @functools.wraps(stage)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not (_NVTX or profiler._is_profiler_enabled):
            return stage(*args, **kwargs)
        nvtx = torch.cuda.nvtx.range(label) if _NVTX else contextlib.nullcontext()
        with nvtx, profiler.record_function(label):
            return stage(*args, **kwargs)

    return call
