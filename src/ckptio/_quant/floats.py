"""The layouts of FP8 and FP4 weights, outside compressed-tensors."""

from ckptio._core.dtypes import Shape
from ckptio._core.nodes import Node
from ckptio._ops import arithmetic, layout
from ckptio._quant import compressed_tensors, steps
from ckptio._quant.module import FLOAT8, SCALES, Block, Module

SCALE_NAMES = ("weight_scale_inv", "weight_scale", "scale", "qscale_weight", "scale_weight")
FUSED_SCALE_NAMES = ("_scale_inv", "_scale")
_USUAL_BLOCK, _MX_BLOCK = 128, (1, 32)


def _block(module: Module, codes: Node, scale: Node) -> Block:
    """The rows and columns that share a scale, from the config or else from the scale's shape."""
    *outer, rows, columns = codes.shape
    match module.settings.get("weight_block_size"):
        case [int(height), int(width)] if height > 0 and width > 0:
            return height, width
        case None:
            pass
        case _:
            module.setting("weight_block_size", ())
    if scale.count == codes.count // (rows * columns):
        return 0, 0
    if outer and scale.shape == (*outer, 1, columns):  # Llama 4's experts have their outputs last
        return 0, 1
    # Only a lone file has no config to ask, and then only an exact grid of the usual size leaves no doubt.
    is_usual = tuple(extent * _USUAL_BLOCK for extent in scale.shape) == codes.shape
    return (_USUAL_BLOCK, _USUAL_BLOCK) if module.scheme is None and is_usual else (1, 0)


def with_scale(module: Module) -> Node:
    """The values of codes that have one scale for the tensor, for each row, or for each block."""
    if module.method == "compressed-tensors":
        return compressed_tensors.unpacked(module)
    module.require_method(None, "fp8", "mxfp8", "fbgemm_fp8", "modelopt")
    own = module.name.removeprefix(module.stem)
    names = SCALE_NAMES if own else FUSED_SCALE_NAMES
    suffix = next(
        (name for name in names if name in module.tensors), names[module.method not in ("fp8", "mxfp8")]
    )
    if module.method == "fp8" and module.codes.dtype == "int8":  # DeepSeek-V4's experts
        codes = steps.e2m1(module.need(own, ["int8"], rank=2))
        return steps.scaled(codes, 32, module.grid(suffix, codes.shape, (1, 32)))
    is_mx = module.method == "mxfp8"
    if module.method == "modelopt":
        algorithm = module.setting(
            "quant_algo", ("fp8", "fp8_per_channel_per_token", "mxfp8", "nvfp4", "mixed_precision")
        )
        if module.codes.dtype == "uint8":
            return nvfp4(module)
        is_mx = algorithm == "mxfp8"
    codes, scale = module.need(own, FLOAT8), module.need(suffix, SCALES)
    if is_mx:
        module.setting("weight_block_size", [list(_MX_BLOCK)], list(_MX_BLOCK))
        module.need(own, FLOAT8, rank=max(2, len(codes.shape)))
        return steps.scaled(codes, _MX_BLOCK[1], module.grid(suffix, codes.shape, _MX_BLOCK))
    if scale.count == 1 and "weight_block_size" not in module.settings:
        return steps.scaled(codes, 0, steps.factors(layout.reshape(scale, (1,) * len(codes.shape))))
    if len(codes.shape) < 2:
        module.need(own, FLOAT8, rank=2)
    block = _block(module, codes, scale)
    return steps.scaled(codes, block[1], module.grid(suffix, codes.shape, block))


def nvfp4(module: Module) -> Node:
    """The values of Model Optimizer's NVFP4. Its second scale multiplies; compressed-tensors' divides."""
    module.require_method("modelopt")
    module.setting("quant_algo", ("nvfp4", "w4a16_nvfp4", "mixed_precision"))
    size = module.setting("group_size", range(1, 1 << 20), 16)
    codes = steps.e2m1(module.need("weight", ["uint8"], rank=2))
    module.need("weight_scale", ["float8_e4m3fn"])
    scales = module.grid("weight_scale", codes.shape, (1, size)), module.scalar("weight_scale_2")
    return steps.scaled(codes, size, arithmetic.binary("multiply", *scales))


def gpt_oss_shape(module: Module) -> Shape:
    experts, rows, count, _ = module.need("_blocks", ["uint8"], rank=4).shape
    return experts, count * 32, rows


def gpt_oss(module: Module) -> Node:
    """The values of experts in MXFP4, with their last two axes swapped as the dense model has them."""
    module.require_method(None, "mxfp4")
    blocks = module.need("_blocks", ["uint8"], rank=4)
    experts, rows, count, _ = blocks.shape
    module.need("_blocks", ["uint8"], (experts, rows, count, 16))
    scales = module.need("_scales", ["uint8", "float8_e8m0fnu"], (experts, rows, count))
    codes = steps.e2m1(layout.reshape(blocks, (experts, rows, count * 16)))
    return steps.turned(steps.scaled(codes, 32, steps.factors(scales)))
