# sentence-transformers/all-MiniLM-L6-v2, which the workers download from Hugging Face, for requests of any size.
name: embedding
budget: {minutes: 10}
workloads:
  - model: serving.py:embedder
    ranges: {batch: {from: 1, to: 16}, length: {from: 1, to: 256}}
