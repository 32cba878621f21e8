"""Rotary position embeddings, with two stretches for long contexts: YaRN's (Peng et al., 2023) and Llama 3's."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from llmtrain.models.kernels.pointwise import rotate
from llmtrain.presets.schema import Llama3RopeConfig, RopeConfig, YarnConfig


class Positions(NamedTuple):
    """Each token's index in its document, with the cosine and sine of its angles as [batch, length, 1, pairs]."""

    in_document: Array
    cos: Array
    sin: Array

    def rotate(self, x: Array) -> Array:
        """Rotates the pairs (i, i + pairs) of a [batch, length, heads, 2 * pairs] array."""
        return rotate(x, self.cos, self.sin)


def embed_positions(in_document: Array, size: int, config: RopeConfig) -> Positions:
    """`in_document` is [batch, length], and `size` is the part of a head that is rotated."""
    frequencies = config.theta ** -(np.arange(0, size, 2) / size)
    amplitude = 1.0
    if yarn := config.yarn:
        frequencies = _stretch_for_yarn(frequencies, config.theta, yarn)
        amplitude = _magnitude(yarn, yarn.mscale) / _magnitude(yarn, yarn.mscale_all_dim)
    if config.llama3:
        frequencies = _stretch_for_llama3(frequencies, config.llama3)
    # Always float32: bfloat16 cannot tell position 257 from 256.
    angles = in_document[..., None, None].astype(jnp.float32) * frequencies.astype(np.float32)
    return Positions(in_document, jnp.cos(angles) * amplitude, jnp.sin(angles) * amplitude)


def softmax_scale(key_size: int, config: RopeConfig) -> float:
    sharpening = _magnitude(config.yarn, config.yarn.mscale_all_dim) ** 2 if config.yarn else 1.0
    return sharpening / math.sqrt(key_size)


def _magnitude(yarn: YarnConfig, mscale: float) -> float:
    return 1 + 0.1 * mscale * math.log(yarn.factor)


def _stretch_for_yarn(frequencies: np.ndarray, theta: float, yarn: YarnConfig) -> np.ndarray:
    """Fast pairs keep their frequency, slow ones are divided by the factor, and those between are blended."""
    pairs = len(frequencies)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(yarn.original_length / (2 * math.pi * times), theta)

    low = max(math.floor(pair_that_turns(yarn.beta_fast)), 0)
    high = min(math.ceil(pair_that_turns(yarn.beta_slow)), 2 * pairs - 1)
    slow = np.clip((np.arange(pairs) - low) / max(high - low, 1e-3), 0, 1)
    return frequencies * (1 - slow + slow / yarn.factor)


def _stretch_for_llama3(frequencies: np.ndarray, config: Llama3RopeConfig) -> np.ndarray:
    """The same blend, but linear in a pair's turns over the original length, not in its index."""
    turns = frequencies * config.original_length / (2 * math.pi)
    return frequencies * np.interp(turns, [config.low_turns, config.high_turns], [1 / config.factor, 1])
