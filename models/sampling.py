"""Chooses the next token from its logits."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax


class Sampling(NamedTuple):
    temperature: float = 0.0  # 0 is greedy
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 0

    def choose(self, logits: Array, step: Array | int) -> Array:
        """From [vocabulary] to one id. Each `step` draws other random numbers."""
        if not self.temperature:
            return logits.argmax()
        logits, ids = (logits - logits.max()) / max(self.temperature, 1e-30), jnp.arange(len(logits))
        if self.top_k or self.top_p:
            logits, ids = lax.top_k(logits, min(self.top_k or len(ids), len(ids)))
        if self.top_p:
            probabilities = jax.nn.softmax(logits)
            of_likelier_tokens = probabilities.cumsum() - probabilities
            logits = jnp.where(of_likelier_tokens < self.top_p, logits, -jnp.inf)
        return ids[jax.random.categorical(jax.random.fold_in(jax.random.key(self.seed), step), logits)]
