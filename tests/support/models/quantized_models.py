"""Small GPTQ, AWQ and compressed-tensors checkpoints, and blocks of GGUF's types.

Each writer rounds the transformers model that it is given to the weights that it writes, so the model is the reference.
AutoGPTQ and AutoAWQ do not install beside a current transformers, so their layouts are written out here, and
tests/checkpoints/safetensors/test_packers.py checks that the libraries' own packers give the same bytes.
"""

import copy
from typing import NamedTuple

import gguf
import numpy as np
import torch

from tests.support.models.checkpoint_tools import edit_json, edit_tensors
from tests.support.models.tiny_models import tiny_tokenizer

# For each of GGUF's types: where a block's float16 factors lie, and sizes that give weights of about 0.1.
_BLOCK_FACTORS = {
    "Q4_0": (0, [1e-2]),
    "Q4_1": (0, [1e-2, -7.5e-2]),
    "Q5_0": (0, [5e-3]),
    "Q5_1": (0, [5e-3, -7.7e-2]),
    "Q8_0": (0, [7e-4]),
    "Q2_K": (80, [4e-3, 6e-3]),
    "Q3_K": (108, [1e-3]),
    "Q4_K": (0, [1e-4, 7.5e-4]),
    "Q5_K": (0, [5e-5, 7.7e-4]),
    "Q6_K": (208, [4e-5]),
    "IQ4_NL": (0, [7e-4]),
    "IQ4_XS": (0, [4e-5]),
}
# For those whose blocks start with scales of one byte: how many, and their range.
_BLOCK_SCALE_BYTES = {"MXFP4": (1, 118, 124), "NVFP4": (4, 0, 24)}


def random_blocks(kind, shape, random):
    """The bytes of a tensor of the GGUF type `kind`. The gguf library unpacks every type, but makes only some."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (np.prod(shape) // weights, size), dtype=np.uint8)
    if kind.name in _BLOCK_SCALE_BYTES:
        count, low, high = _BLOCK_SCALE_BYTES[kind.name]
        blocks[:, :count] = random.integers(low, high, (len(blocks), count))
    else:
        start, sizes = _BLOCK_FACTORS[kind.name]
        factors = (random.uniform(1, 2, (len(blocks), 1)) * sizes).astype(np.float16)
        blocks[:, start : start + 2 * len(sizes)] = factors.view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


class Rounded(NamedTuple):
    bits: int
    codes: torch.Tensor  # [outputs, inputs]
    scales: torch.Tensor  # [outputs, groups]
    zeros: torch.Tensor  # [outputs, groups]
    groups: torch.Tensor  # [inputs]

    def weight(self):
        return self.scales[:, self.groups].float() * (self.codes - self.zeros[:, self.groups])


def round_to_groups(weight, bits, group_size, *, symmetric, scattered=False, lowest_zero=1):
    """Zero points are drawn at random over their whole range, from `lowest_zero`."""
    (outputs, inputs), middle = weight.shape, 1 << (bits - 1)
    random = torch.Generator().manual_seed(0)
    groups = torch.arange(inputs) // (group_size if group_size > 0 else inputs)
    if scattered:
        groups = groups[torch.randperm(inputs, generator=random)]
    shape = (outputs, int(groups.max()) + 1)
    scales = ((torch.rand(shape, generator=random) + 2) * weight.std() / middle).half()
    zeros = torch.full(shape, middle) if symmetric else torch.randint(lowest_zero, 2 * middle, shape, generator=random)
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2 * middle - 1).long()
    return Rounded(bits, codes, scales, zeros, groups)


def pack_words(values, bits, order=None):
    """Packs the last axis into int32s; field j of a word holds its `order[j]`th value."""
    fields = values.reshape(len(values), -1, 32 // bits)[..., order or slice(None)]
    return (fields << torch.arange(0, 32, bits)).sum(-1).int()


def pack_gptq(rounded, version=1):
    bits, less = rounded.bits, 1 if version == 1 else 0
    return {
        "qweight": pack_words(rounded.codes, bits).T,
        "qzeros": pack_words(rounded.zeros.T - less, bits),  # a sum, so -1 borrows as in GPTQModel
        "scales": rounded.scales.T,
        "g_idx": rounded.groups.int(),
    }


def pack_awq(rounded):
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {
        "qweight": pack_words(rounded.codes.T, 4, order),
        "qzeros": pack_words(rounded.zeros.T, 4, order),
        "scales": rounded.scales.T,
    }


def write_gptq(folder, model, *, bits=4, group_size=32, sym=True, desc_act=False, version=1):
    def pack(name, weight):
        rounded = round_to_groups(weight, bits, group_size, symmetric=sym, scattered=desc_act, lowest_zero=0)
        return rounded, pack_gptq(rounded, version)

    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    return write_packed(folder, model, pack, config | ({"checkpoint_format": "gptq_v2"} if version == 2 else {}))


def write_awq(folder, model, *, group_size=32):
    def pack(name, weight):
        rounded = round_to_groups(weight, 4, group_size, symmetric=False, lowest_zero=0)
        return rounded, pack_awq(rounded)

    config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "zero_point": True, "version": "gemm"}
    return write_packed(folder, model, pack, config)


def write_packed(folder, model, pack, config):
    """`pack(name, weight)` gives a projection's `Rounded` and its tensors, or None to leave it as it is."""
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    changes = {}
    for name, module in model.named_modules():
        if name.endswith("_proj") and (packed := pack(name, module.weight)):
            rounded, tensors = packed
            module.weight.copy_(rounded.weight())
            changes |= {f"{name}.weight": None} | {f"{name}.{key}": tensor for key, tensor in tensors.items()}
    edit_tensors(folder, changes)
    edit_json(folder / "config.json", quantization_config=config)
    return folder


def write_compressed_tensors(folder, model, preset, *, scale_dtype=torch.float16, **weight_settings):
    """The library chooses the scales, packs, writes the settings, and unpacks the reference.

    With no `scale_dtype`, scales have the type that the library gives them.
    """
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = quantization.QuantizationArgs(**scheme.weights.model_dump() | weight_settings)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    packed = copy.deepcopy(model)
    quantization.apply_quantization_config(packed, config, show_progress=False)
    layers = {name: module for name, module in packed.named_modules() if hasattr(module, "weight_scale")}
    for module in layers.values():
        global_scale = None
        if hasattr(module, "weight_global_scale"):
            global_scale = generate_gparam(module.weight.min(), module.weight.max())
            module.weight_global_scale.data.copy_(global_scale)
        groups = module.weight.reshape(*module.weight_scale.shape, -1)  # not how tiles lie, but their sizes are alike
        scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights, global_scale)
        module.weight_scale.data.copy_(scale.to(scale_dtype or scale.dtype))
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.data.copy_(zero)

    compressor = ModelCompressor.from_pretrained_model(packed)
    compressor.compress_model(packed)
    packed.save_pretrained(folder)
    compressor.update_config(folder)
    tiny_tokenizer().save_pretrained(folder)
    if scale_dtype:
        scales = {f"{name}.weight_scale": layer.weight_scale.to(scale_dtype) for name, layer in layers.items()}
        edit_tensors(folder, scales)
    compressor.decompress_model(packed)
    for name, module in layers.items():
        model.get_submodule(name).weight.copy_(module.weight.data)
    return folder
