"""What each rank holds."""

import numpy as np
import pytest
import torch

from headrace.backends.torch.sharding import Rank, check_ranks, shard
from headrace.backends.torch.transformer import Transformer
from headrace.errors import ConfigError
from headrace.models.load import load_model
from tests.support.backends.qwen_shapes import QWEN2_7B, dummy_model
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
