"""Tokenize with the model's own library, and derive and verify the torch-free tokenizer recipe."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from compressor.core.metadata import ModelMetadata, TokenizerSpec
from compressor.core.optional_dependencies import import_optional_dependency
from exporters.errors import InputError, wrap_input_errors

ENCODING_FIELDS = {
    "input_ids": "ids",
    "attention_mask": "attention_mask",
    "token_type_ids": "type_ids",
}
"""The `tokenizers.Encoding` attribute that holds each model input."""
VERIFIED_ROW_COUNT = 64
PROBE_TEXTS = ("a", "The Café's 2 CATS,  naïve 猫!", " leading and trailing space\n")
MAX_PROBE_WORD_COUNT = 10_000

type Texts = Sequence[str]
"""One example: a text, or the two texts of a pair."""


@dataclass(frozen=True)
class RecipeTokenizer:
    """The stored recipe, applied as the report's snippet applies it."""

    backend: Any
    prompt: str

    @classmethod
    def from_metadata(cls, metadata: ModelMetadata) -> "RecipeTokenizer":
        tokenizers = import_optional_dependency("tokenizers")
        return cls(tokenizers.Tokenizer.from_str(json.dumps(metadata.tokenizer)), metadata.prompt)

    def __call__(self, texts: Texts) -> Mapping[str, Any]:
        encoding = self.backend.encode(self.prompt + texts[0], *texts[1:])
        return {name: getattr(encoding, field) for name, field in ENCODING_FIELDS.items()}


@dataclass(frozen=True)
class TransformersTokenizer:
    """A transformers tokenizer that truncates to `max_length`."""

    tokenizer: Any
    max_length: int | None
    prompt: str = ""

    def __call__(self, texts: Texts) -> Mapping[str, Any]:
        # As a batch of one: an unbatched call discards an empty second text.
        batch = self.tokenizer(
            *([text] for text in texts),
            truncation=self.max_length is not None,
            max_length=self.max_length,
        )
        return {name: rows[0] for name, rows in batch.items()}


@dataclass(frozen=True)
class SentenceTokenizer:
    """The preprocessing of a sentence-transformers model, with its default prompt."""

    model: Any

    @property
    def tokenizer(self) -> Any:
        return self.model.tokenizer

    @property
    def prompt(self) -> str:
        return self.model.prompts.get(self.model.default_prompt_name) or ""

    def __call__(self, texts: Texts) -> Mapping[str, Any]:
        example = tuple(texts) if len(texts) > 1 else texts[0]
        batch = self.model.preprocess([example], prompt=self.prompt)
        return {name: batch[name][0].tolist() for name in ENCODING_FIELDS if name in batch}


type LibraryTokenizer = TransformersTokenizer | SentenceTokenizer


@dataclass(frozen=True)
class TextEncoder:
    """Maps a text or a pair to the model's inputs, each an int64 tensor of shape (length,)."""

    tokenize: RecipeTokenizer | LibraryTokenizer
    input_names: list[str]

    def __call__(self, *texts: str) -> dict[str, Tensor]:
        encoding = self.tokenize(texts)
        return {name: torch.tensor(encoding[name], dtype=torch.long) for name in self.input_names}


def load_text_encoder(metadata: ModelMetadata, columns: Sequence[Sequence[str]]) -> TextEncoder:
    """Load the library's tokenizer, and verify the stored recipe against it on rows of the data.

    `columns` holds one text column, or two for pairs. Evenly spaced rows and the longest row are
    verified. The recipe itself is used if the library's tokenizer is unavailable: for an ONNX or
    .pt2 file, and for a run that is reopened on a machine without the source model.
    """
    spec, library = metadata.library_tokenizer, None
    if spec and not metadata.tokenizer:
        raise InputError(
            f"the tokenizer of {spec['source']} has no `tokenizers` backend to store in the ONNX "
            "file; give token ids in an .npz file or a file.py:factory"
        )
    if spec:
        with wrap_input_errors(f"cannot load the tokenizer of {spec['source']}"), suppress(OSError):
            library = _load_library_tokenizer(spec)
    if library is None:
        return TextEncoder(RecipeTokenizer.from_metadata(metadata), metadata.token_inputs)
    rows = range(len(columns[0]))
    longest_row = max(rows, key=lambda row: sum(len(column[row]) for column in columns))
    sampled_rows = [*rows[:: max(1, len(rows) // VERIFIED_ROW_COUNT)], longest_row]
    _verify_recipe(metadata, library, ([column[row] for column in columns] for row in sampled_rows))
    return TextEncoder(library, metadata.token_inputs)


def store_tokenizer_recipe(metadata: ModelMetadata, library: LibraryTokenizer) -> None:
    """Set `metadata.tokenizer` and `metadata.prompt` to a verified equivalent of `library`.

    `metadata.token_inputs` names the inputs that are compared.
    """
    library(PROBE_TEXTS[:1])  # a call writes its truncation and padding settings to the backend
    backend = library.tokenizer.backend_tokenizer
    metadata.tokenizer, metadata.prompt = json.loads(backend.to_str()), library.prompt
    max_length = backend.truncation["max_length"] if backend.truncation else 0
    long_text = "first " + "a " * min(max_length, MAX_PROBE_WORD_COUNT) + "!"
    texts = [*PROBE_TEXTS, long_text, " a ".join(library.tokenizer.all_special_tokens[:5])]
    probes: list[Texts] = [[text] for text in texts]
    if metadata.task != "embedding":
        probes += [[texts[1], text] for text in texts]
    if library.prompt and metadata.task == "embedding":
        folded = _fold_prompt_into_template(metadata, backend)
        if _find_mismatch(folded, library, probes) is None:
            metadata.tokenizer, metadata.prompt = folded.tokenizer, folded.prompt
    _verify_recipe(metadata, library, probes)


def _fold_prompt_into_template(metadata: ModelMetadata, backend: Any) -> ModelMetadata:
    """Make the post-processor insert the prompt's tokens, so that callers cannot omit them.

    This is exact only if no token spans the boundary between the prompt and the text.
    """
    encoding = backend.encode(metadata.prompt.rstrip())
    prompt_indices = [i for i, sequence in enumerate(encoding.sequence_ids) if sequence == 0]
    text_index = max(prompt_indices, default=-1) + 1
    special_tokens = [
        {"id": name, "ids": encoding.ids[part], "tokens": encoding.tokens[part]}
        for name, part in (("prefix", slice(text_index)), ("suffix", slice(text_index, None)))
    ]
    processors = import_optional_dependency("tokenizers.processors")
    folded = RecipeTokenizer.from_metadata(metadata).backend
    folded.post_processor = processors.TemplateProcessing(
        single="prefix $A suffix", special_tokens=special_tokens
    )
    return replace(metadata, tokenizer=json.loads(folded.to_str()), prompt="")


def _find_mismatch(
    metadata: ModelMetadata, library: LibraryTokenizer, examples: Iterable[Texts]
) -> Texts | None:
    """Return the first example that the recipe and `library` encode differently."""
    recipe = RecipeTokenizer.from_metadata(metadata)
    for texts in examples:
        actual, expected = recipe(texts), library(texts)
        if any(actual[name] != expected.get(name) for name in metadata.token_inputs):
            return texts
    return None


def _verify_recipe(
    metadata: ModelMetadata, library: LibraryTokenizer, examples: Iterable[Texts]
) -> None:
    if texts := _find_mismatch(metadata, library, examples):
        raise InputError(
            f"the stored tokenizer recipe differs from {type(library.tokenizer).__name__} of "
            f"{library.tokenizer.name_or_path} on {texts[0][:40]!r}"
        )


def _load_library_tokenizer(spec: TokenizerSpec) -> LibraryTokenizer:
    if spec["loader"] == "AutoTokenizer":
        auto_tokenizer = import_optional_dependency("transformers").AutoTokenizer
        tokenizer = auto_tokenizer.from_pretrained(spec["source"], trust_remote_code=False)
        return TransformersTokenizer(tokenizer, spec["max_length"])
    # The meta device frees the weights, which preprocessing does not use.
    return SentenceTokenizer(load_sentence_model(spec["loader"], spec["source"]).to("meta"))


def load_sentence_model(class_name: str, source: str) -> Any:
    """Load `source` on the CPU in float32 with the sentence-transformers class `class_name`."""
    import_optional_dependency("transformers").logging.disable_progress_bar()
    model_class = getattr(import_optional_dependency("sentence_transformers"), class_name)
    return model_class(
        source, device="cpu", trust_remote_code=False, model_kwargs={"dtype": torch.float32}
    )
