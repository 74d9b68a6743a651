"""Kill and resume a run at 20 random times, and compare it with an uninterrupted run."""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

DEMO = Path(__file__).parents[1] / "models/demo/demo.toml"
COMMAND = [sys.executable, "-m", "compressor", "compress", "--config", DEMO, "--macs=0.25"]
COMMAND += ["--epochs=8", "--checkpoint-every=0.2", "--resume"]
KILL_COUNT = 20


def start_run(output_directory):
    """Return the process once it has captured its model."""
    process = subprocess.Popen(
        [*COMMAND, "-o", output_directory], stderr=subprocess.PIPE, text=True
    )
    stages = (line for line in process.stderr if line.startswith("Measuring"))
    assert next(stages, None), "the run failed or had finished"
    return process


def main():
    with tempfile.TemporaryDirectory() as directory:
        uninterrupted, interrupted = (
            Path(directory, "uninterrupted"),
            Path(directory, "interrupted"),
        )
        process, start_time = start_run(uninterrupted), time.perf_counter()
        process.communicate()
        seconds, generator = time.perf_counter() - start_time, random.Random(0)
        for _ in range(KILL_COUNT):
            process = start_run(interrupted)
            time.sleep(generator.uniform(0, 2 * seconds / KILL_COUNT))
            process.kill()
            print(process.communicate()[1].strip().rpartition("\n")[2] or "Starting", flush=True)
            assert process.returncode == -9
        subprocess.run([*COMMAND, "-o", interrupted], check=True)
        assert (interrupted / "model.onnx").read_bytes() == (
            uninterrupted / "model.onnx"
        ).read_bytes()
        print(f"The same file after {KILL_COUNT} kills.")


if __name__ == "__main__":
    main()
