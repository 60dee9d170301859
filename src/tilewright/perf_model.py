"""tilewright's model, for the `prune_configs_by` of anyone's matmul or convolution.

See docs/model.md. `device` is None for the current GPU (an H100 where there is none), or a name
such as "h100".
"""

from tilewright._pruning.convolution import estimate_conv_time
from tilewright._pruning.estimate import estimate_matmul_time
from tilewright._pruning.offer import matmul_configs
from tilewright._pruning.prune import early_config_prune

__all__ = ["early_config_prune", "estimate_conv_time", "estimate_matmul_time", "matmul_configs"]


def __dir__() -> list[str]:
    return __all__
