"""Select the student and teacher tensors to distill, by node names, which cuts preserve."""

from dataclasses import dataclass

from torch.fx import Node

from compressor.analysis.units import matches_pattern
from compressor.core.settings.training import parse_pair
from compressor.graph.network import Network
from compressor.graph.nodes import get_operator_name

MAX_CHANNELS = 2048
STAGE_WEIGHTS = (1.0, 0.5)
"""The loss weights of a convolutional network's final stages, the last stage first."""
FEATURE_MAP_CONSUMERS = (
    "conv2d",
    "max_pool2d",
    "avg_pool2d",
    "adaptive_avg_pool2d",
    "flatten",
    "mean",
)
CHANNELS_LAST_OPERATORS = ("linear", "addmm", "layer_norm", "rms_norm", "embedding")


@dataclass(frozen=True)
class FeatureTap:
    node: str
    dim: int
    """The channel dimension."""


@dataclass(frozen=True)
class FeaturePair:
    student: FeatureTap
    teacher: FeatureTap
    weight: float


def find_feature_pairs(
    student: Network, teacher: Network, specifications: tuple[str, ...] = ()
) -> list[FeaturePair]:
    """Resolve the `--pair` values in `specifications`, or else derive pairs from the graphs.

    A specified pair is omitted if one of its layers is absent, as it may have been cut.
    """
    if not specifications:
        return list(
            map(
                FeaturePair, _find_default_taps(student), _find_default_taps(teacher), STAGE_WEIGHTS
            )
        )
    pairs = []
    for student_pattern, teacher_pattern, weight in map(parse_pair, specifications):
        student_tap = _find_named_tap(student, student_pattern)
        teacher_tap = _find_named_tap(teacher, teacher_pattern)
        if student_tap and teacher_tap:
            pairs.append(FeaturePair(student_tap, teacher_tap, weight))
    return pairs


def _find_default_taps(network: Network) -> list[FeatureTap]:
    """Return the last feature map of each size, or else tokens, or else the last layer's input.

    Tokens are taken at two thirds of the depth; in later layers a classifier ignores most of them.
    """
    shapes = network.infer_shapes()
    maps: dict[tuple[int, ...], FeatureTap] = {}
    tokens, vectors = [], []
    ends_in_tokens = False
    for node in network.graph.nodes:
        name = get_operator_name(node)
        source = node.all_input_nodes[0] if node.all_input_nodes else node
        shape = shapes[source]
        if source.op != "call_function" or not isinstance(shape, tuple) or len(shape) < 2:
            continue
        is_map = (
            name in FEATURE_MAP_CONSUMERS
            and len(shape) == 4
            and shape[0] == network.example_batch_size
        )
        if name == "mean":  # Only a spatial mean implies that dimension 1 holds the channels.
            is_map = is_map and shapes[node].numel() == shape[0] * shape[1]
        if is_map and shape[2] * shape[3] > 1 and shape[1] <= MAX_CHANNELS:
            maps.pop(shape[2:], None)
            maps[shape[2:]], ends_in_tokens = FeatureTap(source.name, 1), False
        elif shape[-1] <= MAX_CHANNELS and name in ("layer_norm", "rms_norm") and len(shape) == 3:
            tokens.append(FeatureTap(source.name, -1))
            ends_in_tokens = True
        elif shape[-1] <= MAX_CHANNELS and name == "linear":
            vectors.append(FeatureTap(source.name, -1))
    if ends_in_tokens:
        return [tokens[len(tokens) * 2 // 3]]
    return list(maps.values())[::-1] or vectors[-1:]


def _find_named_tap(network: Network, pattern: str) -> FeatureTap | None:
    """Return the output of the last layer whose weight name matches `pattern`."""
    stored = network.graph.find_nodes(op="get_attr")
    layers: list[Node] = [
        u for w in stored if matches_pattern(str(w.target), pattern) for u in w.users
    ]
    shapes = network.infer_shapes()
    layers = [n for n in layers if isinstance(shapes[n], tuple) and len(shapes[n]) > 1]
    if not layers:
        return None
    last = max(layers)
    return FeatureTap(last.name, -1 if get_operator_name(last) in CHANNELS_LAST_OPERATORS else 1)
