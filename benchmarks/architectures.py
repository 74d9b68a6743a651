"""Build the gallery's architectures, and others from timm and transformers, with random weights."""

import random

import timm
import torch
import torchvision
import transformers

from tests.support import patterns

TORCHVISION = [
    "resnet18",
    "resnext50_32x4d",
    "densenet121",
    "mobilenet_v2",
    "mobilenet_v3_small",
    "efficientnet_b0",
    "shufflenet_v2_x1_0",
    "squeezenet1_1",
    "googlenet",
    "regnet_y_400mf",
    "convnext_tiny",
    "vgg11_bn",
    "vit_b_32",
    "swin_t",
    "lraspp_mobilenet_v3_large",
]
TIMM = [
    "ghostnet_100",
    "res2net50_26w_4s",
    "repvgg_a0",
    "cspdarknet53",
    "deit_tiny_patch16_224",
    "mobilevit_xxs",
    "mixer_s32_224",
    "poolformer_s12",
    "efficientvit_b0",
]
TRANSFORMERS = ["bert", "distilbert", "roberta", "gpt2", "llama", "vit", "wav2vec2", "t5"]
PATTERNS = ["UNet", "C2f", "Upscaler", "LeNet", "EncoderClassifier", "RecurrentClassifier"]
GALLERY = [
    *(f"torchvision:{name}" for name in TORCHVISION),
    *(f"timm:{name}" for name in TIMM),
    *(f"transformers:{name}" for name in TRANSFORMERS),
    *(f"patterns:{name}" for name in PATTERNS),
]
TASKS = ["Sequence", "Image", "Audio"]
SMALL_TRANSFORMER = {
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 32,
    "intermediate_size": 1024,
    "vocab_size": 1000,
    "pad_token_id": 0,
    "use_cache": False,
}


def create_token_batch(batch_size=2, length=32):
    mask = torch.ones(batch_size, length, dtype=torch.long)
    mask[0, -3:] = 0
    return {"input_ids": torch.randint(5, 1000, (batch_size, length)), "attention_mask": mask}


def build_torchvision_model(name):
    options = {
        "googlenet": {"aux_logits": False, "init_weights": True},
        "lraspp_mobilenet_v3_large": {"weights_backbone": None},
    }
    return torchvision.models.get_model(name, **options.get(name, {})), torch.randn(2, 3, 224, 224)


def build_timm_model(name):
    model = timm.create_model(name)
    return model, torch.randn(2, *model.default_cfg["input_size"])


def build_transformers_model(name, **overrides):
    defaults = transformers.AutoConfig.for_model(name)
    aliases = defaults.attribute_map
    settings = {
        aliases.get(key, key): value
        for key, value in (SMALL_TRANSFORMER | overrides).items()
        if aliases.get(key, key) in defaults.to_dict()
    }
    config = transformers.AutoConfig.for_model(name, **settings)
    if name == "t5":
        model = transformers.T5EncoderModel(config)
    elif name in ("gpt2", "llama"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    else:
        heads = [
            getattr(transformers, f"MODEL_FOR_{task.upper()}_CLASSIFICATION_MAPPING")
            for task in TASKS
        ]
        task = next(
            (t for t, models in zip(TASKS, heads, strict=True) if type(config) in models), None
        )
        model = getattr(
            transformers, f"AutoModelFor{task}Classification" if task else "AutoModel"
        ).from_config(config)
    if model.main_input_name == "pixel_values":
        size = getattr(config, "image_size", 224)
        return model, {"pixel_values": torch.randn(2, config.num_channels, size, size)}
    if model.main_input_name == "input_values":
        return model, {"input_values": torch.randn(2, 4000)}
    return model, create_token_batch()


def build_pattern_model(name):
    examples = {
        "LeNet": torch.randn(2, 1, 28, 28),
        "EncoderClassifier": create_token_batch(),
        "RecurrentClassifier": create_token_batch()["input_ids"],
    }
    return getattr(patterns, name)(), examples.get(name, torch.randn(2, 3, 64, 64))


BUILDERS = {
    "torchvision": build_torchvision_model,
    "timm": build_timm_model,
    "transformers": build_transformers_model,
    "patterns": build_pattern_model,
}


def build_architecture(name):
    """Return the model and an example batch for `library:architecture`."""
    library, architecture = name.split(":")
    torch.manual_seed(0)
    model, example = BUILDERS[library](architecture)
    return model.eval(), example


def shuffle_candidates(seed):
    """Return one model per timm family and every transformers architecture, in random order."""
    generator = random.Random(seed)
    families = generator.sample(timm.list_modules(), len(timm.list_modules()))
    vision = [f"timm:{generator.choice(timm.list_models(module=family))}" for family in families]
    model_types = sorted(transformers.models.auto.modeling_auto.MODEL_MAPPING_NAMES)
    others = [f"transformers:{name}" for name in generator.sample(model_types, len(model_types))]
    return {"transformers": others, "timm": vision}
