"""These plan the launches of the two depthwise families."""

from dataclasses import replace
from typing import Any

from tilewright._core.columns import cdiv
from tilewright._core.launch import Int
from tilewright._core.search.buckets import power_of_two
from tilewright.ops._conv.config import ConvConfig
from tilewright.ops._conv.kernels.arguments import Grid, Slide
from tilewright.ops._conv.plan import ConvPlanner, axis_of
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
        tiles = cdiv(self._strip_count(), config.block_m) * cdiv(self.problem.n, config.block_n)
        return int(self.conv.phases * tiles)

    def depthwise_args(self) -> dict[str, Any]:
        conv, config, down = self.conv, self.config, self.conv.walks[0]
        return {
            "x": self._grid(self.x_slot, conv.x),
            "weight": self._grid(self.weight_slot, conv.weight),
            **self._windows(conv.walks),
            "phase_count": make_divisor(conv.phases if conv.phases > 1 else None),
            "strips": make_divisor(cdiv(down.outputs, config.block_k)),
            "strip_count": Int(self._strip_count()),
            "channel_tiles": make_divisor(cdiv(self.problem.n, config.block_n)),
            "sizes": self._sizes()._replace(m=Int(conv.pixels), k=None),
            "out": self._out(),
            "epilogue": self._epilogue(),
            "BLOCK_M": config.block_m,
            "BLOCK_N": config.block_n,
            "STRIP": config.block_k,
            "TAPS": down.taps,
            "SURE_TAPS": min((phase.taps for phase in down.phases), default=down.taps),
            "STRIDE": down.stride,
            "DILATION": down.dilation,
            "MULTIPLIER": self.problem.n // conv.channels,
            "CHANNELS_LAST": conv.x.strides[1] == 1,
        }

    def _strip_count(self) -> int:
        down, across = self.conv.walks
        return int(self.conv.x.shape[0] * cdiv(down.outputs, self.config.block_k) * across.outputs)

    def _run(self, images: Images) -> int:
        return 1


class SlidingPlanner(DepthwisePlanner):
    config: ConvConfig

    def programs(self) -> int:
        return int(cdiv(self.config.strips(self.conv), self.config.block_n) * self.config.split)

    def sliding_args(self) -> dict[str, Any]:
        conv = self.conv
        return {
            "x": self._lines(self.x_slot, conv.x),
            "weight": self._grid(self.weight_slot, conv.weight)._replace(n=conv.weight.strides[0]),
            **self._strips(),
            "sizes": self._sizes()._replace(k=None),
            "out": self._out()._replace(row=self.problem.out.strides[1]),
            "epilogue": self._epilogue(),
            "slide": self._slide(),
        }

    def _lines(self, slot: int, images: Images) -> Grid:
        """With the pixels a constant apart, a strip's loads need only one address."""
        return self._grid(slot, images)._replace(w=images.strides[3])

    def _strips(self) -> dict[str, Any]:
        config, (down, across) = self.config, self.conv.walks
        return {
            "down": axis_of(down),
            "across": axis_of(across),
            "strips": make_divisor(cdiv(across.outputs, config.block_k)),
            "bands": make_divisor(config.split),
            "band_lines": Int(cdiv(down.outputs, config.split)),
            "threads": Int(config.strips(self.conv)),
        }

    def _slide(self) -> Slide:
        conv, config, (_, filters, _, width) = self.conv, self.config, self.conv.out.shape
        last_x, reach = (width - 1) // config.block_k * config.block_k, config.reach(conv)
        padding = conv.walks[1].padding
        return Slide(
            threads=config.block_n,
            strip=config.block_k,
            reach=reach,
            first_sure=padding,
            past_sure=min(conv.x.shape[3] + padding - last_x * conv.stride[1], reach),
            sure_outputs=width - last_x,
            tall=conv.weight.shape[2],
            wide=conv.weight.shape[3],
            padded_taps=power_of_two(conv.taps),
            stride_y=conv.stride[0],
            stride_x=conv.stride[1],
            filters=filters,
            multiplier=filters // conv.channels,
            is_mirrored=conv.is_transposed,
            has_ptx=bool(self.device.capability) and not self.device.interpreted,
        )
