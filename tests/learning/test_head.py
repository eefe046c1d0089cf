"""The head and its calibration, on made-up vectors."""

import numpy as np
import pytest
from sklearn.kernel_ridge import KernelRidge

from headrace.learning import head as head_module
from headrace.learning import store
from headrace.learning.calibration import Calibration, calibrate
from headrace.learning.head import fit_head

DECAY = 2.8
CENTRES = np.random.default_rng(0).normal(size=(30, 64))


def around(labels, noise, seed=1):
    vectors = CENTRES[labels] + noise * np.random.default_rng(seed).normal(size=(len(labels), 64))
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


def confidences(head, calibration, vectors):
    evidence = head.weigh(vectors)
    return calibration.confidences(evidence, calibration.probabilities(evidence))


def test_held_out_scores_are_those_of_a_fit_without_that_example():
    labels = np.arange(30) % 3
    vectors = around(labels, 1.5)
    head, held_out = fit_head(vectors, labels, DECAY)
    for row in range(len(labels)):
        others = np.arange(len(labels)) != row
        oracle = KernelRidge(alpha=0.1, kernel="rbf", gamma=DECAY / 2).fit(vectors[others], np.eye(3)[labels[others]])
        assert held_out.scores[row] == pytest.approx(oracle.predict(vectors[[row]])[0], abs=2e-3)
    assert held_out.nearness.max() < 0.5 < head.weigh(vectors).nearness.min()


def test_a_text_scores_the_same_alone_and_in_a_batch():
    labels = np.arange(600) % 20
    head, _ = fit_head(around(labels, 2), labels, DECAY)
    texts = around(labels[:37], 2, seed=2)
    alone = np.concatenate([head.weigh(vector[np.newaxis]).scores for vector in texts])
    assert np.array_equal(alone, head.weigh(texts).scores)


def test_many_examples_are_fitted_in_parts_and_a_rare_label_is_not_drowned(monkeypatch):
    sizes = []
    fit = head_module._fit
    monkeypatch.setattr(head_module, "_LARGEST_FIT", 200)
    monkeypatch.setattr(head_module, "_fit", lambda vectors, *rest: sizes.append(len(vectors)) or fit(vectors, *rest))
    labels = np.array([*np.arange(998) % 2, 2, 2])
    head, held_out = fit_head(around(labels, 0.7), labels, DECAY)
    assert len(sizes) == 5 and max(sizes) <= 202
    assert np.array_equal(held_out.scores.argmax(axis=1)[:998], labels[:998])
    assert head.weigh(around([0, 1, 2], 0.7, seed=2)).scores.argmax(axis=1).tolist() == [0, 1, 2]


@pytest.mark.parametrize("noise", [1, 2.5, 3.5])
def test_confidence_is_the_chance_of_being_right(noise):
    labels = np.arange(1000) % 20
    head, held_out = fit_head(around(labels, noise), labels, DECAY)
    texts = around(labels, noise, seed=2)
    accuracy = np.mean(head.weigh(texts).scores.argmax(axis=1) == labels)
    assert confidences(head, calibrate(held_out, labels), texts).mean() == pytest.approx(accuracy, abs=0.05)


def test_texts_of_labels_that_were_held_out_fall_below_the_cut():
    labels = np.arange(200) % 10
    head, held_out = fit_head(around(labels, 1), labels, DECAY)
    calibration = calibrate(held_out, labels)
    real = confidences(head, calibration, around(labels, 1, seed=2))
    off_topic = confidences(head, calibration, around(labels + 10, 1, seed=3))
    assert np.mean(off_topic < np.quantile(real, 0.05)) > 0.75
    assert np.median(off_topic) < 0.5 < np.median(real)


def test_a_text_under_two_labels_is_not_sure():
    labels = np.array([*np.arange(60) % 3, 1])
    vectors = around(labels, 1)
    vectors[-1] = vectors[0]
    head, held_out = fit_head(vectors, labels, DECAY)
    assert confidences(head, calibrate(held_out, labels), vectors[:1])[0] < 0.75


@pytest.mark.parametrize(
    ("labels", "is_fitted"), [(np.arange(29) % 3, False), (np.arange(60) % 30, False), (np.arange(30) % 3, True)]
)
def test_too_few_examples_are_not_calibrated(labels, is_fitted):
    _, held_out = fit_head(around(labels, 1), labels, DECAY)
    assert calibrate(held_out, labels).is_fitted is is_fitted


def test_a_stored_head_comes_back_whole_or_not_at_all(tmp_path, monkeypatch):
    labels = np.arange(9) % 3
    head, held_out = fit_head(around(labels, 1), labels, DECAY)
    path = tmp_path / "heads/a.npz"
    store.save(path, store.Fit(head, Calibration(3.0, 2.0, 1.0, True), held_out))
    loaded = store.load(path)
    assert loaded.calibration == (3.0, 2.0, 1.0, True) and np.array_equal(loaded.head.weights, head.weights)
    assert path.parent.stat().st_mode & 0o077 == 0
    with monkeypatch.context() as patch:
        patch.setattr(store, "VERSION", 2)
        assert store.load(path) is None
    for damaged in (path.read_bytes()[:2000], b"", b"\x80\x04N."):
        path.write_bytes(damaged)
        assert store.load(path) is None
