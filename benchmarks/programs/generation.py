"""Generates at batch 1 and 16 with a transformers decoder that has random weights and a static cache."""

from functools import partial

import torch
import transformers
from steps import DEVICE, DTYPE, IS_SMALL, measure, options

WIDTH, LAYERS, HEADS, WORDS, PROMPT, NEW_TOKENS = (64, 1, 2, 256, 8, 4) if IS_SMALL else (2048, 4, 16, 32000, 128, 64)


def main():
    arguments = options(__doc__, steps=30)
    config = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=WIDTH,
        intermediate_size=WIDTH * 11 // 4,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=HEADS // 2,
    )
    model = transformers.LlamaForCausalLM(config).to(DEVICE, DTYPE).eval()
    # With a static cache, transformers compiles the decoding step itself, and runs the prompt in eager mode.
    compiling = transformers.CompileConfig(mode=arguments.mode, dynamic=False)
    compiling._compile_all_devices = True
    settings = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
    generate = partial(model.generate, cache_implementation="static", compile_config=compiling, **settings)
    for batch in (1, 16):
        prompt = torch.randint(3, WORDS, (batch, PROMPT), device=DEVICE)

        def step(prompt=prompt):
            # Random weights make near ties, so rounding may choose other tokens. Their number is the result.
            return generate(prompt, attention_mask=torch.ones_like(prompt)).numel()

        measure(f"batch {batch}", step, arguments)


if __name__ == "__main__":
    main()
