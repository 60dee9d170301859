"""Offers the performance model to the `prune_configs_by` of anyone's matmul or convolution.

See docs/performance-model.md. `device` is None for the current GPU (an H100 where there is none),
or a name such as "h100".
"""

from tilewright._perf_model.configs import matmul_configs
from tilewright._perf_model.convolution import estimate_conv_time
from tilewright._perf_model.estimate import estimate_matmul_time
from tilewright._perf_model.prune import early_config_prune

__all__ = ["early_config_prune", "estimate_conv_time", "estimate_matmul_time", "matmul_configs"]


def __dir__() -> list[str]:
    return __all__
