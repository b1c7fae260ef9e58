"""Libraries that only some features need, imported when one is used."""

from importlib import import_module
from typing import Any

from flatshot.core.errors import FlatshotError

_EXTRA_BY_MODULE = {
    **dict.fromkeys(("clevercsv", "pandas", "pyarrow", "python_calamine"), "tables"),
    **dict.fromkeys(("onnx", "onnxscript"), "onnx"),
    **dict.fromkeys(("jinja2", "matplotlib", "optuna", "tensorboard"), "research"),
    **dict.fromkeys(("huggingface_hub", "sentence_transformers", "transformers"), "backbones"),
}


def need(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise FlatshotError(
            f"this needs {module}: pip install 'flatshot[{_EXTRA_BY_MODULE[module.partition('.')[0]]}]'"
        ) from error
