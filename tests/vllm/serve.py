"""Print the greedy tokens that vLLM gives. Its workers are spawned, so this is a script."""

import json
import sys

if __name__ == "__main__":
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    folder, prompts, count, options = json.loads(sys.argv[1])
    adapter = options.pop("adapter", None)
    engine = LLM(
        folder,
        dtype="float32",
        enforce_eager=True,
        compilation_config={"custom_ops": ["none"]},
        skip_tokenizer_init=True,
        max_model_len=128,
        kv_cache_memory_bytes=1 << 28,
        **options,
    )
    greedy = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False)
    results = engine.generate(
        [{"prompt_token_ids": prompt} for prompt in prompts],
        greedy,
        lora_request=adapter and LoRARequest("adapter", 1, adapter),
    )
    print("TOKENS", json.dumps([list(result.outputs[0].token_ids) for result in results]))
