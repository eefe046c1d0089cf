import json
import os
import subprocess

import pytest

from tests.support.servers.peers import lm_eval_environment
from tests.support.servers.server import serve_command

CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Peru": "Lima",
    "Australia": "Canberra",
    "Burkina Faso": "Ouagadougou",
    "Kyrgyzstan": "Bishkek",
    "Iceland": "Reykjavík",
    "Nauru": "Yaren",
}


def evaluate(folder, model, arguments):
    """The accuracy, and each (log likelihood, is greedy) behind it."""
    command = [lm_eval_environment() / "bin/python", "-m", "lm_eval", "--model", model, "--model_args", arguments]
    command += ["--tasks", "capitals", "--include_path", folder, "--output_path", folder / model, "--log_samples"]
    settings = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "cache"), "OMP_NUM_THREADS": "1"}
    subprocess.run([*command, "--batch_size", "8", "--device", "cpu"], check=True, env=os.environ | settings)
    (results,), (samples,) = ((folder / model).rglob(pattern) for pattern in ("results*.json", "samples*.jsonl"))
    scores = [pair for line in samples.read_text().splitlines() for pair in json.loads(line)["filtered_resps"]]
    return json.loads(results.read_text())["results"]["capitals"]["acc,none"], scores


@pytest.mark.full
def test_lm_eval_scores_a_task_as_its_own_transformers_back_end_does(tmp_path, real_folder):
    rows = [{"country": country, "answer": index} for index, country in enumerate(CAPITALS)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    task = {
        "task": "capitals",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.json")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "The capital of {{country}} is",
        "doc_to_choice": list(CAPITALS.values()),
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "capitals.yaml").write_text(json.dumps(task))

    with serve_command(real_folder, "--served-model-name", "test", "--dtype", "float32") as server:
        arguments = f"model=test,base_url={server.url}/v1/completions,tokenizer_backend=remote"
        accuracy, scores = evaluate(tmp_path, "local-completions", arguments)
    their_accuracy, their_scores = evaluate(tmp_path, "hf", f"pretrained={real_folder},dtype=float32")

    assert accuracy == their_accuracy and len(scores) == len(CAPITALS) ** 2
    for (ours, greedy), (theirs, their_greedy) in zip(scores, their_scores, strict=True):
        assert float(ours) == pytest.approx(float(theirs), abs=0.05) and greedy == their_greedy
