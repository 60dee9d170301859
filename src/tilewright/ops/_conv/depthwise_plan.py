"""These plan the launches of the two depthwise families."""

from dataclasses import replace
from typing import Any

from tilewright._core.columns import cdiv
from tilewright._core.launch import Int
from tilewright._core.search.buckets import power_of_two
from tilewright.ops._conv.config import ConvConfig
from tilewright.ops._conv.kernels.arguments import Slide
from tilewright.ops._conv.plan import ConvPlanner
from tilewright.ops._conv.problem import Images
from tilewright.ops._gemm.plan import B, make_divisor


class DepthwisePlanner(ConvPlanner):
    def _place_inputs(self) -> None:
        """`pack_b` copies the weights as one channels-last image."""
        super()._place_inputs()
        if not self.config.pack_b:
            return
        weight = self.conv.weight
        source = weight.transposed
        copy = Images.dense(weight.dtype, source.shape, channels_last=True)
        self.weight_slot = self._copy(B, source, copy, 0)
        self.conv = replace(self.conv, weight=copy.transposed)

    def programs(self) -> int:
        config = self.config
        return int(cdiv(self._strip_count(), config.block_m) * cdiv(self.problem.n, config.block_n))

    def depthwise_args(self) -> dict[str, Any]:
        conv, config = self.conv, self.config
        return {
            **self._inputs(),
            "strips": make_divisor(cdiv(conv.out.shape[2], config.block_k)),
            "strip_count": Int(self._strip_count()),
            "channel_tiles": make_divisor(cdiv(self.problem.n, config.block_n)),
            "sizes": self._sizes()._replace(k=None),
            "out": self._out(),
            "epilogue": self._epilogue(),
            "BLOCK_M": config.block_m,
            "BLOCK_N": config.block_n,
            "STRIP": config.block_k,
            "TAPS": conv.weight.shape[2],
            "STRIDE": conv.stride[0],
            "DILATION": conv.dilation[0],
            "MULTIPLIER": self.problem.n // conv.channels,
            "CHANNELS_LAST": conv.x.strides[1] == 1,
        }

    def _strip_count(self) -> int:
        n, _, height, width = self.conv.out.shape
        return int(n * cdiv(height, self.config.block_k) * width)

    def _run(self, images: Images) -> int:
        return 1


class SlidingPlanner(DepthwisePlanner):
    config: ConvConfig

    def programs(self) -> int:
        return int(cdiv(self.config.strips(self.conv), self.config.block_n) * self.config.split)

    def sliding_args(self) -> dict[str, Any]:
        conv, config, inputs = self.conv, self.config, self._inputs()
        # With the pixels a constant apart, a strip's loads and stores need only one address.
        inputs["x"] = inputs["x"]._replace(w=conv.x.strides[3])
        inputs["weight"] = inputs["weight"]._replace(n=conv.weight.strides[0])
        return {
            **inputs,
            "strips": make_divisor(cdiv(conv.out.shape[3], config.block_k)),
            "bands": make_divisor(config.split),
            "band_lines": Int(cdiv(conv.out.shape[2], config.split)),
            "threads": Int(config.strips(conv)),
            "sizes": self._sizes()._replace(k=None),
            "out": self._out()._replace(row=self.problem.out.strides[1]),
            "epilogue": self._epilogue(),
            "slide": self._slide(),
        }

    def _slide(self) -> Slide:
        conv, config, (_, filters, _, width) = self.conv, self.config, self.conv.out.shape
        last_x, reach = (width - 1) // config.block_k * config.block_k, config.reach(conv)
        return Slide(
            threads=config.block_n,
            strip=config.block_k,
            reach=reach,
            first_sure=conv.padding[1],
            past_sure=min(conv.x.shape[3] + conv.padding[1] - last_x * conv.stride[1], reach),
            sure_outputs=width - last_x,
            tall=conv.weight.shape[2],
            wide=conv.weight.shape[3],
            padded_taps=power_of_two(conv.taps),
            stride_y=conv.stride[0],
            stride_x=conv.stride[1],
            filters=filters,
            multiplier=filters // conv.channels,
            has_ptx=bool(self.device.capability) and not self.device.interpreted,
        )
