"""An embedding service and a text generator, by their Hugging Face names.

    python jobs/serving.py embed "a first text" "and another one"
    python jobs/serving.py generate "The cheapest way to run a model is"

Under `farm run --database winners -- ...` they use the winners of embedding.yaml and generator.yaml.
With `pretrained: false` the models have random weights and need no network.
"""

import argparse
import contextlib
import functools
import sys

import torch
import transformers

EMBEDDER, GENERATOR = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"


class Embedder(torch.nn.Module):
    """Returns a vector for each token."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        return self.model(ids, mask).last_hidden_state


def load_embedder(pretrained=True):
    if pretrained:
        return Embedder(transformers.AutoModel.from_pretrained(EMBEDDER, use_kernels=False)).eval()
    config = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    return Embedder(transformers.BertModel(config)).eval()


def load_generator(pretrained=True):
    if pretrained:
        return transformers.AutoModelForCausalLM.from_pretrained(GENERATOR, use_kernels=False).eval()
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6)).eval()


def embedder(batch=1, length=32, pretrained=True):
    ids = torch.randint(1000, 30000, (batch, length))
    return _loaded(load_embedder, pretrained), (ids, torch.ones_like(ids))


def prompt(batch=1, length=32, pretrained=True):
    """Returns the generator with the inputs of its first call, which reads a whole prompt."""
    model = _loaded(load_generator, pretrained)
    return model, inputs_of_call(0, model, batch, length)


def step(batch=1, past=32, pretrained=True):
    """Returns the generator with the inputs of a later call, which reads one token after `past` others."""
    model = _loaded(load_generator, pretrained)
    return model, inputs_of_call(1, model, batch, past)


def inputs_of_call(number, model, batch, length):
    """Returns what `generate` passes to the model in one of its calls, so that a campaign sees the very same graph."""
    calls = []

    def record(module, args, kwargs):
        calls.append(kwargs)
        if len(calls) > number:
            raise _Recorded

    ids = torch.randint(1, model.config.vocab_size - 1, (batch, length), device=model.device)
    with model.register_forward_pre_hook(record, with_kwargs=True), contextlib.suppress(_Recorded):
        model.generate(ids, attention_mask=torch.ones_like(ids), min_new_tokens=2, max_new_tokens=2, pad_token_id=0)
    return calls[number]


class _Recorded(Exception):
    """Ends a generation before its call changes the cache."""


@functools.cache
def _loaded(load, pretrained):
    """Loads a model once, since a campaign asks for it at many sizes."""
    return load(pretrained)


def embed(texts):
    tokens = transformers.AutoTokenizer.from_pretrained(EMBEDDER)(
        texts, padding=True, truncation=True, max_length=256, return_tensors="pt"
    )
    states = torch.compile(load_embedder(), backend="farm")(tokens.input_ids, tokens.attention_mask)
    return torch.nn.functional.normalize((states * tokens.attention_mask[..., None]).sum(1))


def generate(prompts):
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(GENERATOR), load_generator()
    model.forward = torch.compile(model.forward, backend="farm")
    for prompt in prompts:
        tokens = tokenizer(prompt, return_tensors="pt")
        yield tokenizer.decode(model.generate(**tokens, max_new_tokens=40, pad_token_id=tokenizer.eos_token_id)[0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("service", choices=["embed", "generate"])
    parser.add_argument("texts", nargs="+")
    args = parser.parse_args()
    del sys.path[0]  # transformers would take the kernels.py beside this file for its own `kernels` package
    with torch.no_grad():
        for result in (embed if args.service == "embed" else generate)(args.texts):
            print(result)
