"""One class for each pixel."""

from collections.abc import Sequence

from torch import Tensor

from compressor.data.labels import IGNORE_INDEX
from compressor.tasks.categorical import CategoricalTask, has_class_labels
from compressor.tasks.categorical_metrics import TopOneAccuracy
from compressor.tasks.task import TaskSample
from exporters.accuracy import FULL_SCALE

VOID_LABEL = 255


class MeanIoU(TopOneAccuracy):
    """Each image's mean IoU over the classes in its mask or its prediction."""

    def score_examples(self, predicted: Tensor, expected: Tensor) -> Tensor:
        class_count = int(max(predicted.max(), expected.max())) + 1
        return FULL_SCALE * compute_mean_iou(predicted, expected, class_count)


class Segmentation(CategoricalTask):
    """The output is [batch, class, height, width], and a mask [batch, height, width]."""

    labeled_metric = unlabeled_metric = MeanIoU("mean IoU")

    @classmethod
    def matches_sample(cls, sample: TaskSample) -> bool:
        return sample.output.ndim > 3 and has_class_labels(sample)

    def decode_labels(self, labels: Tensor, output_shape: Sequence[int]) -> Tensor:
        if self.count_classes(output_shape) > VOID_LABEL:
            return labels.long()
        return labels.long().masked_fill(labels == VOID_LABEL, IGNORE_INDEX)

    def compute_greedy_reward(self, logits: Tensor, targets: Tensor) -> Tensor:
        return compute_mean_iou(logits.argmax(-1), targets, logits.shape[-1])


def compute_mean_iou(predicted: Tensor, expected: Tensor, class_count: int) -> Tensor:
    """Map two class maps of shape [batch, ...] to each example's mean IoU, [batch]."""
    predicted, expected = predicted.reshape(len(expected), -1), expected.reshape(len(expected), -1)
    is_counted = expected != IGNORE_INDEX

    def count_pixels(classes: Tensor, mask: Tensor) -> Tensor:
        counts = classes.new_zeros(len(classes), class_count)
        return counts.scatter_add_(1, classes.clamp_min(0), mask.long())

    intersection = count_pixels(expected, predicted == expected)
    union = count_pixels(predicted, is_counted) + count_pixels(expected, is_counted) - intersection
    return (intersection / union).nanmean(1).nan_to_num(1)
