"""Lets vLLM's CUDA wheel run on a CPU, with its Triton kernels in Triton's interpreter."""


def name():
    return f"{__name__}.InterpretedPlatform"


def __getattr__(attribute):
    """vLLM calls `name` while it is still being imported, so the class must come later."""
    if attribute != "InterpretedPlatform":
        raise AttributeError(attribute)
    import torch
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    global InterpretedPlatform

    class InterpretedPlatform(CpuPlatform):
        @classmethod
        def import_kernels(cls):
            """The wheel has none for a CPU."""

        @classmethod
        def check_and_update_config(cls, config):
            """Keeps the piecewise compilation that a GPU has, though with no Inductor."""
            mode = config.compilation_config.mode
            super().check_and_update_config(config)
            if config.lora_config is None:
                config.compilation_config.mode, config.compilation_config.compile_sizes = mode, []

        @classmethod
        def get_attn_backend_cls(cls, *arguments, **options):
            return AttentionBackendEnum.TRITON_ATTN.get_path()

    torch.library.define("_C::init_cpu_memory_env", "(int[] nodes) -> ()")
    torch.library.impl("_C::init_cpu_memory_env", "default", lambda nodes: None)
    torch.cuda.get_device_capability = lambda *arguments: (9, 0)
    return InterpretedPlatform
