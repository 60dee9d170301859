"""Without a GPU, importing this has Triton really compile for an H100, and launch nothing."""

import os
from types import SimpleNamespace

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "0"
    import triton
    from triton.backends.compiler import GPUTarget

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
            launcher_cls=lambda source, metadata: lambda *arguments: None,
            utils=SimpleNamespace(
                get_device_properties=lambda device: {"max_shared_mem": 227 * 1024},
                load_binary=lambda *arguments: (1, 1, 32, 0, 1024),
                unload_module=lambda module: None,
            ),
        )
    )
