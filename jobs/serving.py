"""An embedding service and a text generator, by their Hugging Face names.

    python jobs/serving.py embed "a first text" "and another one"
    python jobs/serving.py generate "The cheapest way to run a model is"

Under `farm run --database winners -- ...` they use tuned winners. With `pretrained: false` the models have random
weights and need no network.
"""

import argparse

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
    with torch.no_grad():
        for result in (embed if args.service == "embed" else generate)(args.texts):
            print(result)
