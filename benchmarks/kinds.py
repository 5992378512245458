"""Other kinds of model than text decoders, with random weights, beside bf16 in plain transformers.

Each runs through its own `generate` or `forward`. Rates leave out the time of the first token.
"""

import argparse
import gc
from functools import partial

import torch
import transformers

import quantkit
from benchmarks.generate import NEW, PLAIN_NEW, PROMPT, random_ids
from benchmarks.generate_requests import warm_seconds
from benchmarks.shapes import built, random_model
from benchmarks.timing import describe_machine


def rate(model, new, **inputs):
    generate = partial(model.generate, **inputs, do_sample=False)
    first, whole = (warm_seconds(partial(generate, max_new_tokens=n), 1) for n in (1, new))
    return (new - 1) / (whole - first)


def text(ids):
    return dict(input_ids=ids, attention_mask=torch.ones_like(ids))


def vision_language():
    words = dict(hidden_size=3584, intermediate_size=18944, num_hidden_layers=28, eos_token_id=None)
    words |= dict(num_attention_heads=28, num_key_value_heads=4)
    words |= dict(
        rope_parameters=dict(rope_type="default", rope_theta=1e6, mrope_section=[16, 24, 24])
    )
    vision = dict(hidden_size=1280, intermediate_size=3420, out_hidden_size=3584)
    auto = transformers.AutoModelForImageTextToText
    model = built(auto, "qwen2_5_vl", text_config=words, vision_config=vision)
    ids, picture = random_ids(1, PROMPT + 256), model.config.image_token_id
    ids[0, 4], ids[0, 5:261] = model.config.vision_start_token_id, picture
    looking = text(ids) | dict(
        mm_token_type_ids=(ids == picture).int(),
        pixel_values=torch.randn(32 * 32, 3 * 2 * 14 * 14, device="cuda", dtype=model.dtype),
        image_grid_thw=ids.new_tensor([[1, 32, 32]]),
    )
    return model, {
        "Qwen2.5-VL 7B, tokens/s": partial(rate, **text(random_ids(1, PROMPT))),
        "  with a picture": partial(rate, **looking),
    }


def speech():
    sizes = dict(d_model=1280, num_mel_bins=128, begin_suppress_tokens=None)
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 32, f"{side}_attention_heads": 20, f"{side}_ffn_dim": 5120}
    model = built(transformers.AutoModelForSpeechSeq2Seq, "whisper", **sizes)
    features = torch.randn(1, 128, 3000, device="cuda", dtype=model.dtype)
    return model, {"Whisper large, tokens/s": partial(rate, input_features=features)}


def adapter():
    def adapted_rate(model, new):
        import peft

        lora = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
        adapted = peft.get_peft_model(model, lora).eval()
        found = rate(adapted, new, **text(random_ids(1, PROMPT)))
        adapted.unload()
        return found

    return random_model("Llama-3-8B"), {"Llama 3 8B with a rank-16 LoRA, tokens/s": adapted_rate}


def encoder():
    @torch.no_grad()
    def milliseconds(model, _):
        return 1e3 * warm_seconds(partial(model, **text(random_ids(1, 32))), 21)

    sizes = dict(hidden_size=1024, intermediate_size=4096, num_attention_heads=16)
    model = built(transformers.AutoModel, "bert", num_hidden_layers=24, **sizes)
    return model, {"BERT large, one text of 32 tokens, ms": milliseconds}


KINDS = {kind.__name__: kind for kind in (vision_language, speech, adapter, encoder)}


def compare(kind):
    model, rows = kind()
    dense = [measure(model, PLAIN_NEW) for measure in rows.values()]
    quantkit.quantize_model(model)
    for (label, measure), plain in zip(rows.items(), dense, strict=True):
        print(f"{label:44} {plain:8.1f} {measure(model, NEW):8.1f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", default=list(KINDS), choices=KINDS)
    print(f"{describe_machine():44} {'bf16':>8} {'int4':>8}")
    for name in parser.parse_args().kinds:
        compare(KINDS[name])
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
