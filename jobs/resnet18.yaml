# timm/resnet18.a1_in1k, which the workers download from Hugging Face.
name: resnet18
budget: {minutes: 10}
workloads:
  - model: models.py:resnet18
    shapes: [{batch: 1, size: 224}]
