"""The vLLM plug-in. `sharding.py` and `weights.py` do not import vLLM."""


def register() -> None:
    """The entry point, which vLLM calls in each of its processes, whatever the model."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from quantkit.vllm.config import QuantkitConfig

    register_quantization_config(QuantkitConfig.get_name())(QuantkitConfig)
