"""AutoGPTQ and AutoAWQ pack the same bytes as the writers that the other tests use."""

import importlib
import sys
from types import ModuleType

import pytest
import torch

from tests.support.models.quantized_models import pack_awq, pack_gptq, round_to_groups
from tests.support.servers.peers import packers_environment, site_packages

pytestmark = pytest.mark.full

OUTPUTS, INPUTS = 96, 256


@pytest.fixture
def import_packer(monkeypatch):
    """Imports one module of a library without the library's `__init__`, which needs an older transformers."""
    packages = site_packages(packers_environment())

    def load(name):
        parts = name.split(".")
        for depth in range(1, len(parts)):
            package = ModuleType(".".join(parts[:depth]))
            package.__path__ = [str(packages.joinpath(*parts[:depth]))]
            monkeypatch.setitem(sys.modules, package.__name__, package)
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "accelerate", ModuleType("accelerate"))  # imported, but not used for packing
            return importlib.import_module(name)

    return load


def rounded_layer(*settings, **options):
    layer = torch.nn.Linear(INPUTS, OUTPUTS, bias=False).requires_grad_(False)
    layer.weight.normal_(generator=torch.Generator().manual_seed(0))
    rounded = round_to_groups(layer.weight, *settings, **options)
    layer.weight.copy_(rounded.weight())
    return layer, rounded


def assert_same_tensors(ours, module):
    assert ours.keys() == module.state_dict().keys()
    for name, theirs in module.state_dict().items():
        torch.testing.assert_close(ours[name].to(theirs.dtype), theirs, rtol=0, atol=0)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(("group_size", "scattered"), [(32, False), (128, True), (48, True), (-1, False)])
def test_autogptq_packs_the_same_bytes(import_packer, bits, symmetric, group_size, scattered):
    layer, rounded = rounded_layer(bits, group_size, symmetric=symmetric, scattered=scattered)
    packed = import_packer("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear(
        bits, group_size, INPUTS, OUTPUTS, bias=False
    )
    packed.pack(layer, rounded.scales.float(), rounded.zeros.float(), rounded.groups.int())
    assert_same_tensors(pack_gptq(rounded), packed)


@pytest.mark.parametrize("group_size", [32, 128])
def test_autoawq_packs_the_same_bytes(import_packer, group_size):
    layer, rounded = rounded_layer(4, group_size, symmetric=False, lowest_zero=0)
    packed = import_packer("awq.modules.linear.gemm").WQLinear_GEMM.from_linear(
        layer, 4, group_size, scales=rounded.scales.T.float(), zeros=rounded.zeros.T.float()
    )
    assert_same_tensors(pack_awq(rounded), packed)
