"""Models by their Hugging Face names. With `pretrained: false` they have random weights and need no network.

Winners depend on shapes and not on weights, so those tuned either way serve both.
"""

import re

import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file


class LastHiddenState(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        return self.model(*inputs).last_hidden_state


class Logits(LastHiddenState):
    def forward(self, *inputs):
        return self.model(*inputs).logits


def distilbert(batch=1, length=128, pretrained=True):
    if pretrained:
        model = transformers.AutoModel.from_pretrained("distilbert/distilbert-base-uncased", use_kernels=False)
    else:
        model = transformers.DistilBertModel(transformers.DistilBertConfig())
    ids = torch.randint(1000, 20000, (batch, length))
    mask = (torch.arange(length) < length * 4 // 5 + 1).long().repeat(batch, 1)
    return LastHiddenState(model).eval(), (ids, mask)


# timm's names for ResNet's weights, and those of transformers, which unlike timm needs no torchvision.
_RESNET_NAMES = [
    (r"^(conv|bn)1", r"resnet.embedder.embedder.\1"),
    (r"^layer(\d)\.", lambda match: f"resnet.encoder.stages.{int(match[1]) - 1}.layers."),
    (r"\.(conv|bn)(\d)", lambda match: f".layer.{int(match[2]) - 1}.{match[1]}"),
    (r"downsample\.(\d)", lambda match: f"shortcut.{('conv', 'bn')[int(match[1])]}"),
    (r"\.conv\.", ".convolution."),
    (r"\.bn\.", ".normalization."),
    (r"^fc", "classifier.1"),
]


def resnet18(batch=1, size=224, pretrained=True):
    widths = [64, 128, 256, 512]
    config = transformers.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=widths, num_labels=1000)
    model = transformers.ResNetForImageClassification(config)
    if pretrained:
        weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
        for pattern, replacement in _RESNET_NAMES:
            weights = {re.sub(pattern, replacement, name): tensor for name, tensor in weights.items()}
        model.load_state_dict(weights)
    return Logits(model).eval(), (torch.randn(batch, 3, size, size),)


def decoder(batch=1, length=128, layers=4):
    """A small Llama, with random weights: RMS norm, rotary embeddings and grouped causal attention."""
    config = transformers.LlamaConfig(
        vocab_size=8000,
        hidden_size=768,
        intermediate_size=2048,
        num_hidden_layers=layers,
        num_attention_heads=12,
        num_key_value_heads=4,
        use_cache=False,
    )
    return LastHiddenState(transformers.LlamaModel(config)).eval(), (torch.randint(0, 8000, (batch, length)),)


def bert(batch=1, length=128, layers=6):
    """BERT's encoder, with random weights."""
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=layers), add_pooling_layer=False)
    return LastHiddenState(model).eval(), (torch.randint(1000, 20000, (batch, length)),)


def qwen2(batch=1, length=128, layers=4):
    """Layers of Qwen2-0.5B's sizes, with random weights."""
    sizes = {"hidden_size": 896, "intermediate_size": 4864, "num_attention_heads": 14, "num_key_value_heads": 2}
    config = transformers.Qwen2Config(vocab_size=8000, num_hidden_layers=layers, use_cache=False, **sizes)
    return LastHiddenState(transformers.Qwen2Model(config)).eval(), (torch.randint(0, 8000, (batch, length)),)


def resnet50(batch=1, size=224):
    """ResNet-50, with random weights."""
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    return _with_statistics(Logits(model), torch.randn(batch, 3, size, size))


def mobilenet_v2(batch=1, size=224):
    """MobileNetV2, with random weights."""
    model = transformers.MobileNetV2ForImageClassification(transformers.MobileNetV2Config(num_labels=1000))
    return _with_statistics(Logits(model), torch.randn(batch, 3, size, size))


def _with_statistics(model, images):
    """Fits the batch norms to the images. Otherwise random weights make the activations vanish or explode."""
    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum = 1.0
    with torch.no_grad():
        model.train()(images)
    return model.eval(), (images,)


def at_precision(model, dtype="float32", precision="highest", **arguments):
    """Returns one of the models above in another dtype, or with another precision of float32 products."""
    module, inputs = globals()[model](**arguments)
    torch.set_float32_matmul_precision(precision)
    dtype = getattr(torch, dtype)
    return module.to(dtype), tuple(x.to(dtype) if x.is_floating_point() else x for x in inputs)


def quantized(model="distilbert", scheme="int8-dynamic", dtype="float32", **arguments):
    """Returns one of the models above, with its linear layers quantised by torchao."""
    from torchao import quantization
    from torchao.prototype.quantization.int4.inference_workflow import PrototypeInt4WeightOnlyConfig

    configs = {
        "int8-dynamic": quantization.Int8DynamicActivationInt8WeightConfig(),
        "int8-weights": quantization.Int8WeightOnlyConfig(),
        "int4-weights": quantization.IntxWeightOnlyConfig(torch.int4, quantization.PerGroup(32)),
        "int4-packed": PrototypeInt4WeightOnlyConfig(group_size=32),
    }
    module, inputs = {"distilbert": distilbert, "decoder": decoder}[model](**arguments)
    quantization.quantize_(module.to(getattr(torch, dtype)), configs[scheme])
    return module, inputs
