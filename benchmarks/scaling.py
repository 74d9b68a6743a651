"""Time analysis plus surgery on transformers of growing depth."""

import time

import architectures

from compressor.analysis.units import Analysis
from compressor.graph.lowering import lower_program
from compressor.transforms.cut import cut_network
from exporters.capture import capture_model
from tests.support import patterns
from tests.support.cut_verification import sample_gates


def time_surgery(network):
    z = sample_gates(Analysis(network), 0.5)
    start = time.process_time()
    cut_network(Analysis(network), z)
    return time.process_time() - start


def main():
    for layer_count in (12, 40, 120):
        model = patterns.EncoderClassifier(layers=layer_count)
        network = lower_program(capture_model(model, architectures.create_token_batch()))
        seconds = min(time_surgery(network) for _ in range(3))
        print(f"{layer_count} layers: {seconds:.2f} s", flush=True)


if __name__ == "__main__":
    main()
