"""Tells whether a state is being taken for Hugging Face's `save_pretrained`.

`from_pretrained` builds plain layers, and would load fp8 values into them without their scales. So
that state must be dequantised. The method has no hook, and may belong to a model or a pipeline that
`quantize` never saw, so the call stack is all there is to go by.
"""

import inspect


def is_saving_pretrained() -> bool:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("peft."):
            return False  # it keeps only the adapters, so dequantising would be wasted
        if frame.f_code.co_name == "save_pretrained":
            return True
        frame = frame.f_back
    return False
