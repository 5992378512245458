"""Build and load a model as one of vLLM's ranks does, and save what each linear layer holds.

This serves for models whose attention or recurrence has no operator in cpu_platform/.
"""

import json
import os
import sys

import torch

if __name__ == "__main__":
    import vllm.v1.worker.cpu.shm  # noqa: F401  (it stands in for torch.accelerator)
    from vllm.config import set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.layers.attention.mla_attention import _get_kv_b_proj_input_dtype
    from vllm.model_executor.layers.linear import LinearBase
    from vllm.model_executor.model_loader import get_model
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    jobs, rendezvous, rank, ranks = json.loads(sys.argv[1])
    os.environ["VLLM_DIST_IDENT"] = "test"
    for number, (options, target) in enumerate(jobs):
        keeps_id = options.pop("keep_id", False)
        arguments = EngineArgs(
            dtype="float32",
            enforce_eager=True,
            skip_tokenizer_init=True,
            max_model_len=128,
            tensor_parallel_size=ranks,
            **options,
        )
        if keeps_id:  # offline, vLLM takes the default cache's folder for the id
            arguments.model = options["model"]
        config = arguments.create_engine_config()
        with set_current_vllm_config(config), torch.no_grad():
            if number == 0:
                init_distributed_environment(ranks, rank, f"file://{rendezvous}", rank, "gloo")
                initialize_model_parallel(ranks)
            held = {"hash": None}
            for name, layer in get_model(vllm_config=config).named_modules():
                if isinstance(layer, LinearBase) and "conv1d" not in name:
                    x = torch.eye(getattr(layer, "input_size_per_partition", layer.input_size))
                    if name.endswith("kv_b_proj"):  # as in a prefill's later chunks
                        x = x.to(_get_kv_b_proj_input_dtype(layer, False))
                    held[name] = layer.quant_method.apply(layer, x)
            held["hash"] = repr(config.compile_factors())
        torch.save(held, f"{target}-{rank}")
