"""Small seeded encoders and classifiers, written by transformers itself."""

import string

import transformers
from tokenizers import BertWordPieceTokenizer, Tokenizer

from tests.support.models.tiny_models import randomized

ENCODERS = ["bert", "distilbert", "roberta", "xlm-roberta", "mpnet", "nomic_bert"]
POSITIONS = 160  # past MPNet's last bucket of distances

_CHARACTERS = string.ascii_lowercase + string.digits + ".,:?"
_VOCABULARY = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *_CHARACTERS, *(f"##{each}" for each in _CHARACTERS)]
_SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}


def write_encoder(folder, family="bert", labels=None, **config):
    """Returns the model. With `labels` it is a classifier. Each character is a token."""
    transformers.logging.disable_progress_bar()
    sizes = {"dim": 64, "hidden_dim": 128, "n_layers": 2, "n_heads": 2} if family == "distilbert" else _SIZES
    shared = {"vocab_size": len(_VOCABULARY), "max_position_embeddings": POSITIONS, "pad_token_id": 1}
    named = {"id2label": dict(enumerate(labels))} if labels else {}
    settings = transformers.AutoConfig.for_model(family, **sizes | shared | named | config)
    kind = transformers.AutoModelForSequenceClassification if labels else transformers.AutoModel
    model = randomized(kind.from_config(settings, attn_implementation="eager"))
    model.save_pretrained(folder)
    encoder_tokenizer().save_pretrained(folder)
    return model


def encoder_tokenizer():
    pieces = BertWordPieceTokenizer({piece: number for number, piece in enumerate(_VOCABULARY)})
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(pieces.to_str()),
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
        pad_token="[PAD]",
        unk_token="[UNK]",
        cls_token="[CLS]",
        sep_token="[SEP]",
    )
