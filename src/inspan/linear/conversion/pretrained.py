"""Makes Hugging Face's `save_pretrained` write dequantised weights.

`from_pretrained` builds plain layers, which cannot load fp8 values. The method has no hook, and may
belong to a model of which `quantize` saw only a part. So it is wrapped in the libraries' base
classes, once a layer holds only fp8. Other models pass through unchanged.
"""

import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

from torch import nn

from inspan.core.devices import HOST
from inspan.linear.conversion.storage import dequantized

_BASE_CLASSES = {
    "transformers.modeling_utils": "PreTrainedModel",
    "diffusers.models.modeling_utils": "ModelMixin",
    "huggingface_hub.hub_mixin": "ModelHubMixin",
}


def guard_save_pretrained(fp8_layer: type[nn.Module]) -> None:
    """A library that is not imported has made no model, so this imports none."""
    for module, name in _BASE_CLASSES.items():
        base: Any = getattr(sys.modules.get(module), name, None)
        if base is not None and not hasattr(base.save_pretrained, "_dequantizes"):
            base.save_pretrained = _guarded(base.save_pretrained, fp8_layer)


def _guarded(save: Callable[..., Any], fp8_layer: type[nn.Module]) -> Callable[..., Any]:
    @wraps(save)
    def guarded(self: Any, *arguments: Any, **options: Any) -> Any:
        modules = self.named_modules(remove_duplicate=False) if isinstance(self, nn.Module) else ()
        layers = {name: each for name, each in modules if isinstance(each, fp8_layer)}
        if not layers or _saves_only_adapters(self):
            return save(self, *arguments, **options)
        call = inspect.signature(save).bind(self, *arguments, **options)
        if (given := call.arguments.get("state_dict")) is not None:
            call.arguments["state_dict"] = state = dict(given)
            for name, layer in layers.items():
                _dequantize(layer, state, f"{name}.")
        with ExitStack() as hooks:
            for layer in layers.values():
                hooks.enter_context(layer.register_state_dict_post_hook(_dequantize))
            return save(*call.args, **call.kwargs)

    vars(guarded)["_dequantizes"] = True
    return guarded


def _saves_only_adapters(model: Any) -> bool:
    """A model of diffusers has this flag too, but saves all its weights."""
    is_of_transformers = any(each.__name__ == "PreTrainedModel" for each in type(model).__mro__)
    return is_of_transformers and getattr(model, "_hf_peft_config_loaded", False)


def _dequantize(layer: Any, state: dict[str, Any], prefix: str, metadata: object = None) -> None:
    """The result is on the host, since the device may have no room for all the weights."""
    key = f"{prefix}weight"
    if key in state and f"{key}_scale" in state:
        weight = dequantized(state[key], state.pop(f"{key}_scale"))
        state[key] = weight.to(HOST, layer.weight.dtype)
