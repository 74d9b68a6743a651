"""Users' models and data, from the command line to the report's snippet."""

import html
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import sentence_transformers
import timm
import torch
from PIL import Image

from compressor.core.job import Job
from compressor.core.progress import ignore_progress
from compressor.data.image_processors import TorchvisionProcessor
from compressor.pipeline.preparation import prepare_run
from compressor.pipeline.resumption import reopen_task_data
from compressor.storage.state_file import load_state
from tests.support.library_models import save_bert, save_image
from tests.support.project import run_command, run_expecting_input_error, run_for_report

pytestmark = pytest.mark.usefixtures("project")
MARKUP = "<img src=x onerror=alert(1)>"
TEXTS = [["good", "bad"][index % 2] + " film" * (index % 3) for index in range(120)]


def predict_with_snippet(arguments):
    """Run the snippet of run/report.html on each of `arguments`, in a process without torch."""
    page = Path("run/report.html").read_text("utf-8")
    code = html.unescape(re.search(r'<pre id="snippet">(.*?)</pre>', page, re.S)[1])
    code += f"\nimport sys\nassert 'torch' not in sys.modules\narguments = {arguments!r}"
    code += "\nprint(json.dumps([np.asarray(predict(x)).tolist() for x in arguments]))"
    return json.loads(subprocess.check_output([sys.executable, "-I", "-c", code], cwd="run"))


def test_image_snippet_and_bench_reproduce_report():
    paths = []
    for name, color in ((MARKUP, (200, 30, 30)), ("sea", (30, 30, 200))):
        for index, (mode, suffix) in enumerate([("RGB", "JPG"), ("RGBA", "png"), ("L", "bmp")] * 3):
            paths.append(Path("photos", name, f"{index}.{suffix}").absolute())
            save_image(paths[-1], Image.new("RGB", (30 + index, 40), color).convert(mode))
        Path("photos", name, "notes.txt").touch()
    model = timm.create_model("test_resnet", num_classes=2)
    torch.save({"state_dict": model.state_dict(prefix="module.")}, "weights.pth")
    training = run_command(
        "train timm:test_resnet --weights weights.pth --data photos --test photos --macs 0.5 "
        "--epochs 2 --allow-chance"
    )
    assert training.exit_code == 0, training.output
    dataset = reopen_task_data(load_state(Path("run")), Path("run")).splits.test.dataset
    assert isinstance(dataset.preprocess, TorchvisionProcessor)
    assert run_command("cut run").exit_code == 0
    report = run_for_report("export run")
    accuracy = report["scores"]["test"]["value"]
    assert "2 files" in report["notes"][0]
    predicted = np.array(predict_with_snippet(list(map(str, paths))))
    assert 100 * np.mean(predicted == [x.parent.name for x in paths]) == pytest.approx(accuracy)
    assert "<img" not in Path("run/report.html").read_text("utf-8")
    (benchmark,) = run_for_report("bench run/model.onnx --data photos")
    assert benchmark["value"] == pytest.approx(accuracy)


def test_named_classes_select_agreement_metric():
    model, images = timm.create_model("test_resnet"), torch.randn(16, 3, 32, 32)
    job = Job.from_options({"model": model, "data": images, "val": images})
    task = prepare_run(job, None, ignore_progress).task_data.task
    assert task.select_metric(is_labeled=False).name == "top-1 agreement"


def test_text_snippet_reproduces_report():
    labels = {0: "NEGATIVE", 1: "POSITIVE"}
    save_bert("bert", "BertForSequenceClassification", id2label=labels)
    expected = [labels["good" in text] for text in TEXTS]
    rows = [f"{index};{text};{expected[index].lower()}\n" for index, text in enumerate(TEXTS)]
    Path("table.csv").write_text("id;Sentence;Label\n" + "".join(rows))
    command = "compress hf:bert --data table.csv --test table.csv --macs 0.2 --epochs 3"
    assert "--allow-chance" in run_expecting_input_error(command)
    report = run_for_report(f"{command} --allow-chance")
    is_correct = np.array(predict_with_snippet(TEXTS)) == expected
    assert 100 * is_correct.mean() == pytest.approx(report["scores"]["test"]["value"])


def test_sentence_encoder_snippet_applies_prompt():
    save_bert("base")
    original = sentence_transformers.SentenceTransformer(
        "base", prompts={"query": "query"}, default_prompt_name="query", device="cpu"
    )
    original.save("encoder", create_model_card=False)
    Path("texts.txt").write_text("\n".join(TEXTS))
    report = run_for_report("compress hf:encoder --data texts.txt --macs 0.5 --epochs 2")
    assert report["scores"]["val"]["metric"] == "cosine"
    (actual,) = predict_with_snippet(["good film"])
    with_prompt, without_prompt = (original.encode("good film", prompt=x) for x in (None, ""))
    assert np.linalg.norm(actual - with_prompt) < np.linalg.norm(actual - without_prompt) / 2


def test_saved_config_repeats_run_and_result_compresses_again():
    Path("job.toml").write_text('\ufeffmodel = "net.py:mlp"\r\ndata = "small.npz"\r\nmax-drop = 50')
    first = run_for_report("compress --config job.toml --macs 0.5 --epochs 2")
    run_for_report("compress --config run/config.toml -o repeated")
    assert Path("repeated/model.onnx").read_bytes() == Path("run/model.onnx").read_bytes()
    second = run_for_report(
        "compress run/model.pt2 --data small.npz --macs 0.5 --epochs 2 -o again"
    )
    assert second["dense"]["macs"] == first["model"]["macs"] >= 2 * second["model"]["macs"]
    Path("job.toml").write_text("speed_up = 2")
    assert "did you mean 'speedup'" in run_expecting_input_error("compress --config job.toml")


def test_archive_larger_than_memory_is_refused(monkeypatch):
    np.savez_compressed("zeros.npz", x=np.zeros((100_000, 8)))
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"total": 10**7}))
    assert "memory" in run_expecting_input_error("compress net.py:mlp --data zeros.npz")
