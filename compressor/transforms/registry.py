"""The optional transforms, in the order in which a run applies them."""

from compressor.transforms.base import FileTransform, NetworkTransform
from compressor.transforms.factorization import Factorization
from compressor.transforms.quantization import Quantization

NETWORK_TRANSFORMS: list[NetworkTransform] = [
    Factorization(),
]
"""Applied to the network before the gates are learned."""

FILE_TRANSFORMS: list[FileTransform] = [
    Quantization(),
]
"""Applied to the verified ONNX file."""
