"""Read a data source for a model with one input, or for a text model."""

import json

from tokenizers import Tokenizer, models, pre_tokenizers

from compressor.core.metadata import ModelMetadata
from compressor.core.settings import Settings
from compressor.data.reader import DataReader
from exporters.signature import ForwardSignature


def create_reader(metadata=None, parameters=("x",), required=1, version=2, **options):
    signature = ForwardSignature(list(parameters), required)
    settings = Settings.from_options(options)
    return DataReader(signature, metadata or ModelMetadata(), settings, version=version)


def create_text_metadata(task=None):
    tokenizer = Tokenizer(models.WordLevel({"[UNK]": 0}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return ModelMetadata(
        task=task, tokenizer=json.loads(tokenizer.to_str()), token_inputs=["input_ids"]
    )


def read_numbers(source, metadata=None, **options):
    """Return the input rows and the labels (or None) of `source` as lists."""
    inputs, labels = next(create_reader(metadata, **options)(source).iterate_batches(10_000))
    return inputs["x"].tolist(), None if labels is None else labels.tolist()


def write_file(directory, text, name="t.csv"):
    path = directory / name
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path
