"""Rules for operators that resample or rearrange the spatial dimensions of feature maps."""

import re

from compressor.analysis.rule_context import RuleContext, register_rule
from compressor.analysis.trace import Layout

RESAMPLING_PATTERNS = """max_pool{}d max_pool{}d_with_indices avg_pool{}d adaptive_avg_pool{}d
    _adaptive_avg_pool{}d adaptive_max_pool{}d upsample_nearest{}d _upsample_nearest_exact{}d
    reflection_pad{}d replication_pad{}d """


@register_rule("".join(RESAMPLING_PATTERNS.replace("{}", rank) for rank in "123"))
@register_rule("""upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa max_unpool2d max_unpool3d""")
def propagate_resampling(op: RuleContext) -> Layout | list[Layout]:
    """Each channel is resampled separately. The digit in the name is the spatial rank."""
    spatial_rank = int(re.findall(r"\d", op.name)[-1])
    source = op.input_layout
    if op["indices"]:  # of max_unpool
        source = op.broadcast([source, op.get_layout(op["indices"])])
    op.freeze(*source[-spatial_rank:])
    returns_indices = isinstance(op.output_shape, list)
    shape = op.output_shape[0] if returns_indices else op.output_shape
    layout = [*source[:-spatial_rank], *map(op.allocate_frozen, shape[-spatial_rank:])]
    return [layout, layout] if returns_indices else layout


@register_rule("grid_sampler grid_sampler_2d grid_sampler_3d")
def propagate_grid_sample(op: RuleContext) -> Layout:
    """Input [batch, channels, ...] is sampled at a grid [batch, ..., coordinates]."""
    batch, channels, *spatial_axes = op.input_layout
    grid_batch, *points, coordinates = op.get_layout(op["grid"])
    op.slots.tie(batch, grid_batch)
    op.freeze(*spatial_axes, *points, coordinates)
    return [batch, channels, *points]


@register_rule("im2col")
def propagate_patch_extraction(op: RuleContext) -> Layout:
    """[..., channels, height, width] becomes [..., channels * kernel area, patches]."""
    *batch, channels, height, width = op.input_layout
    op.freeze(height, width)
    kernel_area = op.output_shape[-2] // len(channels)
    return [*batch, channels.repeat(kernel_area), op.allocate_frozen(op.output_shape[-1])]


@register_rule("col2im")
def propagate_patch_summation(op: RuleContext) -> Layout:
    """[..., channels * kernel area, patches] becomes [..., channels, height, width]."""
    *batch, columns, patches = op.input_layout
    op.freeze(patches)
    channels = op.slots.allocate(op.output_shape[-3])
    op.slots.tie(columns, channels.repeat(len(columns) // len(channels)))
    return [*batch, channels, *map(op.allocate_frozen, op.output_shape[-2:])]


@register_rule("pixel_shuffle")
def propagate_pixel_shuffle(op: RuleContext) -> Layout:
    *batch, channels, height, width = op.input_layout
    op.freeze(height, width)
    outputs = op.slots.allocate(op.output_shape[-3])
    op.slots.tie(channels, outputs.repeat(op["upscale_factor"] ** 2))
    return [*batch, outputs, *map(op.allocate_frozen, op.output_shape[-2:])]


@register_rule("pixel_unshuffle")
def propagate_pixel_unshuffle(op: RuleContext) -> Layout:
    *batch, channels, height, width = op.input_layout
    op.freeze(height, width)
    outputs = channels.repeat(op["downscale_factor"] ** 2)
    return [*batch, outputs, *map(op.allocate_frozen, op.output_shape[-2:])]
