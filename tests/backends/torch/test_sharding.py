"""What each rank holds."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.gpu.setting import QWEN2_7B
from headrace.backends.torch.sharding import Rank, check_ranks, shard
from headrace.backends.torch.transformer import Transformer
from headrace.errors import ConfigError
from headrace.models.load import load_model
from tests.support.backends.dummy_models import dummy_model
from tests.support.models.families import TOKENS, write_family
from tests.support.models.interpreter import interpreted_states
from tests.support.models.quantized_models import write_gptq
from tests.support.models.tiny_models import tiny_model


@pytest.mark.parametrize("desc_act", [False, True])
def test_an_mlp_is_cut_into_whole_groups_even_where_they_do_not_divide(tmp_path, desc_act):
    model = load_model(write_gptq(tmp_path, tiny_model("qwen2", intermediate_size=7 * 32), desc_act=desc_act))
    downs = [shard(model, Rank(number, 4)).bodies[1].down.weight for number in range(4)]
    groups = [np.unique(down.group_index(), return_counts=True) for down in downs]
    assert [ids.tolist() for ids, _ in groups] == [[0, 1], [2, 3], [4, 5], [6]]
    assert all((counts == 32).all() for _, counts in groups)


def test_a_rank_holds_only_its_share():
    model = dummy_model(QWEN2_7B)
    whole, part = (Transformer(model, rank, torch.float16, torch.device("meta")) for rank in (Rank(), Rank(3, 4)))
    assert (whole.weights.bytes, whole.sizes.pages) == (4 * part.weights.bytes, 4 * part.sizes.pages)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "ranks", "sizes"), [(28, 4, 8, "1, 2, 4, 28"), (12, 3, 2, "1, 3, 6, 12")]
)
def test_a_size_that_cannot_work_is_refused_with_those_that_can(heads, kv_heads, ranks, sizes):
    config = QWEN2_7B | {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 128}
    with pytest.raises(ConfigError, match=f"tensor_parallel_size is {ranks}, .* only over {sizes}$"):
        check_ranks(dummy_model(config), ranks)


def test_a_size_must_suit_every_kind_of_head():
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    heads = {"num_attention_heads": 16, "linear_num_key_heads": 4, "linear_num_value_heads": 12}
    model = dummy_model(QWEN2_7B | {"model_type": "qwen3_5_text"} | layers | heads)
    message = "12 heads with 4 key heads and 16 heads with 4 key heads can be split only over 1, 2, 4$"
    with pytest.raises(ConfigError, match=message):
        check_ranks(model, 8)


def test_value_heads_go_with_their_key_head_wherever_they_lie(tmp_path):
    """GGUF files order them so that neighbours read different key heads."""
    write_family(tmp_path, "qwen3_5")
    model = load_model(tmp_path)
    net = replace(model.bodies[0], key_head_of=(0, 1, 0, 1))
    model = replace(model, blocks=[replace(model.blocks[0], body=net)], final_norm=None)
    embedded = interpreted_states(replace(model, blocks=[]), TOKENS)
    parts = [replace(shard(model, Rank(number, 2)), embedding=model.embedding) for number in range(2)]
    assert [part.bodies[0].key_head_of for part in parts] == [(0, 0), (0, 0)]
    summed = sum(interpreted_states(part, TOKENS) - embedded for part in parts)
    np.testing.assert_allclose(summed, interpreted_states(model, TOKENS) - embedded, atol=1e-5)
