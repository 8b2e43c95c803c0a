# distilbert/distilbert-base-uncased, which the workers download from Hugging Face.
name: distilbert
budget: {minutes: 10}
workloads:
  - model: models.py:distilbert
    shapes: [{batch: 1, length: 128}]
