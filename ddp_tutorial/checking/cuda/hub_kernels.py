"""Stops libraries from downloading CUDA kernels from the Hugging Face Hub. None could run here."""

from types import ModuleType
from typing import Any

from ddp_tutorial.instrumenting.patching import Function, intercept


def refuse_downloads(kernels: ModuleType) -> None:
    @intercept(kernels, "get_kernel")
    def get_kernel(original: Function, *args: Any, **kwargs: Any) -> None:
        # `kernels` raises this type if no build fits the machine, so callers fall back on it.
        raise FileNotFoundError("The checker's CUDA stand-in cannot load a kernel from the Hub.")


def use_default_attention(modeling_utils: ModuleType) -> None:
    """Replace FlashAttention and Hub kernels, such as "owner/name", with the model's default."""
    name = "_check_and_adjust_attn_implementation"
    if not hasattr(modeling_utils.PreTrainedModel, name):  # Older versions download no kernels.
        return

    @intercept(modeling_utils.PreTrainedModel, name)
    def choose(
        original: Function, model: Any, /, attn_implementation: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if "flash" in str(attn_implementation) or "/" in str(attn_implementation):
            attn_implementation = None
        return original(model, attn_implementation, *args, **kwargs)


HUB_KERNEL_USERS: dict[str, Function] = {
    "kernels": refuse_downloads,
    "transformers.modeling_utils": use_default_attention,
}
