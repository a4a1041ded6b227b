"""Importing this registers "epmoe" with transformers, under two independent switches.

`experts_implementation="epmoe"` runs a rank's experts with a `MoELayer`, and
`DistributedConfig(ep_implementation="epmoe")` moves tokens between ranks with an `Exchange`.
"""

from importlib.util import find_spec

from epmoe.errors import ConfigError

try:
    from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
    from transformers.integrations.moe import ExpertsInterface
except ImportError as error:
    raise ConfigError(
        f"this needs transformers 5.17 or later: pip install 'epmoe[transformers]' ({error})"
    ) from error

from epmoe.integrations.transformers.bypass import refuse_bypassing_models
from epmoe.integrations.transformers.experts import experts_forward
from epmoe.integrations.transformers.sharing import configure, exchanges

__all__ = ["configure", "exchanges"]

ExpertsInterface.register("epmoe", experts_forward)
FP8ExpertsInterface.register("epmoe", experts_forward)
refuse_bypassing_models()

_HAS_EXPERT_PARALLEL = find_spec("transformers.distributed.expert_parallel") is not None
if _HAS_EXPERT_PARALLEL:
    from transformers.distributed.expert_parallel import EPImplementationInterface

    from epmoe.integrations.transformers.parallel import ExpertParallel

    EPImplementationInterface.register("epmoe", ExpertParallel)
