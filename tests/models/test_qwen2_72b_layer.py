"""One layer with the real shapes of Qwen2-72B in GPTQ int4. The reference needs about 10 GB of memory."""

import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import save_file

from tests.support.backends.native import model_logits
from tests.support.models.checkpoint_tools import edit_json, relative_error
from tests.support.models.quantized_models import Rounded, pack_gptq
from tests.support.models.tiny_models import reference_logits

pytestmark = pytest.mark.full

SHAPES = {"hidden_size": 8192, "intermediate_size": 29568, "num_attention_heads": 64, "num_key_value_heads": 8}
GROUP_SIZE = 128
TOKENS = list(range(20))

PRINT_PEAK_MEMORY = """
import re, sys
from tests.support.backends.native import cpu_backend
backend = cpu_backend(sys.argv[1], max_model_len=256, max_num_seqs=1)
print(re.search(r"VmHWM:\\s*(\\d+) kB", open("/proc/self/status").read())[1])
"""


def random_projection(outputs, inputs):
    groups = (outputs, inputs // GROUP_SIZE)
    codes = torch.randint(1, 16, (outputs, inputs), dtype=torch.int8)
    scales = ((torch.rand(groups) + 1) / (6.5 * inputs**0.5)).half()  # outputs as large as inputs
    return Rounded(4, codes, scales, torch.full(groups, 8, dtype=torch.int8), torch.arange(inputs) // GROUP_SIZE)


@pytest.fixture(scope="module")
def layer(tmp_path_factory):
    """The checkpoint's folder, and the logits that transformers gives for TOKENS."""
    folder = tmp_path_factory.mktemp("layer")
    config = transformers.Qwen2Config(vocab_size=256, num_hidden_layers=1, rope_theta=1e6, **SHAPES)
    with torch.device("meta"):
        model = transformers.Qwen2ForCausalLM(config).requires_grad_(False)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)

    torch.manual_seed(0)
    exact, stored = {}, {}
    for name, parameter in model.named_parameters():
        if name.endswith("_proj.weight"):
            rounded = random_projection(*parameter.shape)
            stored |= {name.replace("weight", key): part.contiguous() for key, part in pack_gptq(rounded).items()}
            exact[name] = rounded.weight()
        else:
            stored[name] = torch.randn(parameter.shape).half()
            exact[name] = stored[name].float()
    save_file(stored, folder / "model.safetensors")
    config.save_pretrained(folder)
    quantization = {"quant_method": "gptq", "bits": 4, "group_size": GROUP_SIZE, "sym": True, "desc_act": False}
    edit_json(folder / "config.json", quantization_config=quantization)
    model.load_state_dict(exact, assign=True)
    return folder, reference_logits(model, TOKENS)


def test_it_computes_what_transformers_does(layer):
    folder, expected = layer
    assert relative_error(model_logits(folder, TOKENS, max_model_len=256), expected) < 0.03


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_never_holds_a_second_copy_of_the_weights(layer, request):
    folder, _ = layer
    output = subprocess.check_output([sys.executable, "-c", PRINT_PEAK_MEMORY, folder], cwd=request.config.rootpath)
    assert int(output) * 1024 < 1.25 * (folder / "model.safetensors").stat().st_size + 300e6
