# distilbert/distilgpt2, which the workers download from Hugging Face, as transformers' `generate` calls it.
name: generator
budget: {minutes: 10}
workloads:
  - model: serving.py:prompt
    ranges: {length: {from: 1, to: 512}}
  - model: serving.py:step
    ranges: {past: {from: 1, to: 1022}}
