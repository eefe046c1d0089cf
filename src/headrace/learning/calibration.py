"""From a head's evidence to the probability of each label, and to the chance that the best one is right."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.learning.head import Evidence, Indexes

Doubles = NDArray[np.float64]

_FEWEST_OF_A_LABEL = 3  # with fewer, leaving one out changes the label too much to tell anything
_FEWEST_IN_ALL = 30
_NEARNESS_WEIGHT = 0.5

# The defaults count as a few examples, so that a small or faultless set cannot pull the fit far.
_PRIOR_STRENGTHS = np.linspace(0, 0.9, 10)
_PRIOR_WEIGHT = 2.0
_PRIOR_WEIGHT_OF_SHARPNESS = 5.0

# Examples show nothing that is off topic, so the fit is told that some messages are, and how little they score.
_OFF_TOPIC_STRENGTH = 0.1
_OFF_TOPIC_SHARE = 0.02


class Calibration(NamedTuple):
    """The defaults are what fits on BANKING77's training split come to, for few and for many labels."""

    sharpness: float = 11.0  # of the softmax
    slope: float = 9.0  # of the confidence's logit, with the strength of the evidence
    offset: float = -2.4
    is_fitted: bool = False

    def probabilities(self, evidence: Evidence) -> Doubles:
        """Supposing that the text has one of the labels."""
        return np.exp(_log_softmax(self.sharpness * _contrasts(evidence)))

    def confidences(self, evidence: Evidence, probabilities: Doubles) -> Doubles:
        """Low for a text that is far from the examples, and for one that is between two labels."""
        logits = self.slope * _strengths(evidence) + self.offset
        confidences: Doubles = np.minimum(np.exp(-np.logaddexp(0, -logits)), probabilities.max(axis=1))
        return confidences


BY_NEAREST = Calibration(sharpness=14.5)  # for a head that goes by the nearest text, whose scores lie closer together


def calibrate(held_out: Evidence, labels: Indexes) -> Calibration:
    """Gives the defaults if the examples are too few."""
    usable = np.flatnonzero(np.bincount(labels)[labels] >= _FEWEST_OF_A_LABEL)
    if len(usable) < _FEWEST_IN_ALL:
        return Calibration()
    evidence = held_out.of(usable)
    truths = labels[usable]
    slope, offset = _fit_confidence(_strengths(evidence), evidence.scores.argmax(axis=1) == truths)
    return Calibration(_fit_sharpness(_contrasts(evidence), truths), slope, offset, is_fitted=True)


def _fit_sharpness(contrasts: Doubles, truths: Indexes) -> float:
    from scipy.optimize import minimize_scalar  # late, so that a head from the cache does without it

    def loss(sharpness: float) -> float:
        surprise = -_log_softmax(sharpness * contrasts)[np.arange(len(truths)), truths].sum()
        return float(surprise + _PRIOR_WEIGHT_OF_SHARPNESS * np.log(sharpness / Calibration().sharpness) ** 2)

    return float(minimize_scalar(loss, bounds=(0.1, 100), method="bounded", options={"xatol": 0.01}).x)


def _fit_confidence(strengths: Doubles, is_right: NDArray[np.bool_]) -> tuple[float, float]:
    """Logistic regression. Its slope is kept positive, so that distance from the examples always costs confidence."""
    from scipy.optimize import minimize
    from scipy.special import expit

    default = Calibration()
    count = len(strengths)
    inputs = np.concatenate([strengths, _PRIOR_STRENGTHS, [_OFF_TOPIC_STRENGTH]])
    targets = np.concatenate([is_right, expit(default.slope * _PRIOR_STRENGTHS + default.offset), [0]])
    weights = np.concatenate(
        [np.ones(count), np.full(len(_PRIOR_STRENGTHS), _PRIOR_WEIGHT), [_OFF_TOPIC_SHARE * count]]
    )

    def loss(line: Doubles) -> float:
        logits = line[0] * inputs + line[1]
        return float(np.sum(weights * (np.logaddexp(0, logits) - targets * logits)))

    slope, offset = minimize(loss, [default.slope, default.offset], bounds=[(1, None), (None, None)]).x
    return float(slope), float(offset)


def _strengths(evidence: Evidence) -> Doubles:
    scores = evidence.scores.astype(np.float64)
    strengths: Doubles = scores.max(axis=1) - scores.mean(axis=1) + _NEARNESS_WEIGHT * evidence.nearness
    return strengths


def _contrasts(evidence: Evidence) -> Doubles:
    """Far from the examples all scores shrink, but their differences still tell. The root restores them by half."""
    scores = evidence.scores.astype(np.float64)
    contrasts: Doubles = scores / np.sqrt(np.abs(scores).max(axis=1, keepdims=True) + 1e-12)
    return contrasts


def _log_softmax(logits: Doubles) -> Doubles:
    shifted = logits - logits.max(axis=1, keepdims=True)
    logprobs: Doubles = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return logprobs
