"""Whole models with random weights, each with one step as its users would run it."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

Step = Callable[[Any], Tensor]


class Sizes(NamedTuple):
    width: int
    hidden: int
    layers: int
    heads: int
    batch: int
    tokens: int

    def tiny(self) -> "Sizes":
        """For a rehearsal."""
        return Sizes(128, 256, 1, 8, 1, min(self.tokens, 40))

    def options(self) -> dict[str, Any]:
        names = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
        return dict(zip(names, self, strict=False))

    def ids(self) -> Tensor:
        return torch.randint(5, 90, (self.batch, self.tokens))


class Workload(NamedTuple):
    description: str
    build: Callable[[Sizes], tuple[nn.Module, Step]]
    sizes: Sizes
    trains: bool = False
    compiles: bool = True
    is_replayed: bool = False  # from a CUDA graph


class DiffusionBlock(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width, self.heads = sizes.width, sizes.heads
        self.norm = nn.LayerNorm(width, elementwise_affine=False)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, sizes.hidden), nn.Linear(sizes.hidden, width)
        self.activation = nn.GELU("tanh")

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        query, key, value = (
            layer(normed).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(query, key, value)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(self.activation(self.up(self.norm(x))))  # type: ignore[no-any-return]


class FullCache:
    """Keys and values of one length. Each step overwrites the last, so a graph can be replayed."""

    def __init__(self, config: Any, length: int) -> None:
        shape = 2, 1, config.num_key_value_heads, length, config.head_dim
        self.layers = [[*noise(*shape)] for _ in range(config.num_hidden_layers)]

    def update(self, key: Tensor, value: Tensor, layer: int, *_: Any, **__: Any) -> list[Tensor]:
        keys, values = self.layers[layer]
        keys[:, :, -1:], values[:, :, -1:] = key, value
        return self.layers[layer]


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def training(loss_of: Step) -> Step:
    @cache
    def optimizer_of(model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)

    def step(model: nn.Module) -> Tensor:
        loss, optimizer = loss_of(model), optimizer_of(model)
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def prefill(x: Tensor) -> Step:
    return lambda model: model(x, use_cache=False, logits_to_keep=1).logits


def bert(sizes: Sizes) -> tuple[nn.Module, Step]:
    model, x = transformers.BertModel(transformers.BertConfig(**sizes.options())), sizes.ids()
    return model, lambda model: model(x).last_hidden_state


def bert_training(sizes: Sizes) -> tuple[nn.Module, Step]:
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes.options()))
    x = sizes.ids()
    return model, training(lambda model: model(x, labels=x[:, 0] % 2).loss)


def vit(sizes: Sizes) -> tuple[nn.Module, Step]:
    model = transformers.ViTModel(transformers.ViTConfig(**sizes.options()))
    images = noise(sizes.batch, 3, 224, 224)
    return model, lambda model: model(images).last_hidden_state


def gpt2(sizes: Sizes) -> tuple[nn.Module, Step]:
    config = transformers.GPT2Config(n_embd=sizes.width, n_layer=sizes.layers, n_head=sizes.heads)
    return transformers.GPT2LMHeadModel(config), prefill(sizes.ids())


def qwen_training(sizes: Sizes) -> tuple[nn.Module, Step]:
    config = transformers.Qwen3Config(**sizes.options(), num_key_value_heads=8, vocab_size=4096)
    model, x = transformers.Qwen3ForCausalLM(config), sizes.ids()
    return model, training(lambda model: model(x, labels=x, use_cache=False).loss)


def diffusion(sizes: Sizes) -> tuple[nn.Module, Step]:
    x = noise(sizes.batch, sizes.tokens, sizes.width)
    return nn.Sequential(*(DiffusionBlock(sizes) for _ in range(sizes.layers))), lambda m: m(x)


def llama(sizes: Sizes, decodes: bool = False) -> tuple[nn.Module, Step]:
    options = sizes.options() | {"num_key_value_heads": 8, "max_position_embeddings": 8192}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**options))
    if not decodes:
        return model, prefill(sizes.ids())
    token, position = torch.tensor([[7]]), torch.tensor([[sizes.tokens - 1]])
    past = FullCache(model.config, sizes.tokens)

    def decode(model: Any) -> Any:
        h = model.model.embed_tokens(token)
        rotation = model.model.rotary_emb(h, position)
        for layer in model.model.layers:
            h = layer(h, attention_mask=None, position_embeddings=rotation, past_key_values=past)
        return model.lm_head(model.model.norm(h))

    return model, decode


_BERT, _LLAMA = partial(Sizes, 768, 3072, 12, 12), partial(Sizes, 4096, 14336, 4, 32, 1)
_DECODING = Workload("", partial(llama, decodes=True), _LLAMA(1024), compiles=False)
WORKLOADS = {
    "bert": Workload("BERT-base, 32 × 512 tokens", bert, _BERT(32, 512)),
    "bert_1": Workload("BERT-base, 128 tokens", bert, _BERT(1, 128)),
    "vit": Workload("ViT-L/16, 64 images", vit, Sizes(1024, 4096, 24, 16, 64, 197)),
    "gpt2": Workload("GPT-2, 16 × 1,024 tokens", gpt2, _BERT(16, 1024)),
    "llama": Workload("4 layers of Llama 3 8B, 4,096 tokens", llama, _LLAMA(4096)),
    "decode": _DECODING._replace(description="The same layers, one token after 1,023"),
    "decode_graph": _DECODING._replace(description="That from a CUDA graph", is_replayed=True),
    "dit": Workload(
        "4 blocks of Flux's sizes, 4,608 tokens", diffusion, Sizes(3072, 12288, 4, 24, 1, 4608)
    ),
    "bert_train": Workload("BERT-base, 32 × 512 tokens", bert_training, _BERT(32, 512), True),
    "qwen_train": Workload(
        "8 layers of Qwen3 0.6B, 8 × 2,048 tokens",
        qwen_training,
        Sizes(1024, 3072, 8, 16, 8, 2048),
        trains=True,
    ),
}
