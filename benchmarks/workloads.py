"""Trained models and their data, as factories. GATECUT_DATA names the directory with the data."""

import csv
import os
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

MODELS = Path(__file__).parents[1] / "models"
sys.path += [str(MODELS), str(MODELS / "demo")]

from reference_data import cifar_test, cifar_train  # noqa: E402, F401
from resnet56 import Block, ResNet56  # noqa: E402

IMAGENETTE_CLASSES = [0, 217, 482, 491, 497, 566, 569, 571, 574, 701]
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def load_resnet18():
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    head = torch.nn.Linear(model.fc.in_features, len(IMAGENETTE_CLASSES))
    head.load_state_dict({k: v[IMAGENETTE_CLASSES] for k, v in model.fc.state_dict().items()})
    model.fc = head
    return model


def load_imagenette(split, flip_probability):
    from torchvision import datasets, transforms

    steps = [
        transforms.RandomHorizontalFlip(flip_probability),
        transforms.ToTensor(),
        transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
    directory = Path(os.environ["GATECUT_DATA"], "imagenette", split)
    return datasets.ImageFolder(directory, transforms.Compose(steps))


def load_imagenette_train():
    return load_imagenette("train", flip_probability=0.5)


def load_imagenette_test():
    return load_imagenette("val", flip_probability=0)


class ProjectingBlock(Block):
    """Computes the shortcut by a convolution, as Torch-Pruning cannot trace channel padding."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        if self.channel_padding:
            self.project = torch.nn.Conv2d(inputs, outputs, 1, bias=False)
            matrix = torch.eye(outputs)[:, self.channel_padding : -self.channel_padding]
            self.project.weight.data = matrix[..., None, None].clone()

    def compute_shortcut(self, x):
        return self.project(x[:, :, ::2, ::2]) if self.channel_padding else x


def load_resnet56(block=Block):
    model = ResNet56(block)
    weights = load_file(Path(os.environ["GATECUT_DATA"], "cifar10/resnet56.safetensors"))
    model.load_state_dict(model.state_dict() | weights)
    return model


def load_distilbert():
    import transformers

    return transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT)


def load_sst2(*splits):
    import transformers

    rows = []
    for split in splits:
        with Path(os.environ["GATECUT_DATA"], "sst2", f"{split}.tsv").open() as file:
            rows += csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILBERT)
    encoded = map(torch.tensor, tokenizer([row["sentence"] for row in rows])["input_ids"])
    return [
        {"input_ids": ids, "attention_mask": torch.ones_like(ids), "label": int(row["label"])}
        for ids, row in zip(encoded, rows, strict=True)
    ]


def load_sst2_train():
    return load_sst2("train")


def load_sst2_test():
    return load_sst2("dev", "test")
