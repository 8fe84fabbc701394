"""Small copies of real architectures, each with an input."""

import torch
import transformers
from torch import nn

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 1, "head_dim": 16}


def _text(name, sizes=TEXT, model=transformers.AutoModel.from_config, **more):
    def build(**changes):
        config = getattr(transformers, f"{name}Config")(**sizes | more | changes)
        return model(config), torch.randint(3, 50, (2, 9))

    return build


def _image(name):
    def build():
        config = getattr(transformers, f"{name}Config")(image_size=16, patch_size=8, **SIZES)
        return transformers.AutoModel.from_config(config), torch.randn(2, 3, 16, 16)

    return build


def _encoder():
    layer = nn.TransformerEncoderLayer(32, 2, 64, activation="gelu", batch_first=True)
    return nn.TransformerEncoder(layer, 2), torch.randn(2, 9, 32)


def _sequential():
    shared = nn.Linear(32, 32)
    steps = shared, nn.GELU("tanh"), nn.Linear(32, 32), nn.SiLU(), nn.Dropout(), shared
    return nn.Sequential(*steps), torch.randn(9, 32)


_T5 = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2, "vocab_size": 50}
MODELS = {
    "bert": _text("Bert"),
    "vit": _image("ViT"),
    "clip": _image("CLIPVision"),
    "gpt2": _text("GPT2", {"vocab_size": 50, "n_embd": 32, "n_layer": 2, "n_head": 2}),
    "opt": _text("OPT", ffn_dim=64),
    "llama": _text("Llama", DECODER),
    "gemma3": _text("Gemma3Text", DECODER),
    "phi3": _text("Phi3", DECODER),
    "nemotron": _text("Nemotron", DECODER),
    "modernbert": _text("ModernBert", cls_token_id=1, sep_token_id=2),
    "distilbert": _text("DistilBert", hidden_dim=64),
    "t5": _text("T5", _T5, transformers.T5EncoderModel, feed_forward_proj="gated-gelu"),
    "falcon": _text("Falcon", bias=True),
    "bloom": _text("Bloom"),
    "encoder": _encoder,
    "sequential": _sequential,
}


def run(model, x):
    like = next(model.parameters())
    y = model(x.to(like) if x.is_floating_point() else x.to(like.device))
    return y if isinstance(y, torch.Tensor) else y[0]
