"""Exact problems for the indexer, and their results in FP64."""

from dataclasses import dataclass

import numpy as np
from dsl_support import E4M3, powers_of_two, small_integers


def reference(q, k, k_scale, weights, starts, ends, outside=-np.inf):
    scores = np.maximum(q.astype(np.float64) @ k.astype(np.float64).T, 0)
    logits = np.einsum("th,thj->tj", weights.astype(np.float64), scores) * k_scale
    keys = np.arange(len(k))
    return np.where((starts[:, None] <= keys) & (keys < ends[:, None]), logits, outside)


def signed_powers(rng, shape):
    return powers_of_two(rng, shape) * rng.choice(np.float32([-1, 1]), shape)


@dataclass
class Contiguous:
    q: np.ndarray
    k: np.ndarray
    k_scale: np.ndarray
    weights: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    @classmethod
    def draw(cls, tokens, keys, heads=5, depth=32, *, seed=0):
        """The ranges are unrelated to each other, and some are empty."""
        rng = np.random.default_rng([seed, tokens, keys, heads, depth])
        return cls(
            small_integers(rng, (tokens, heads, depth), E4M3),
            small_integers(rng, (keys, depth), E4M3),
            signed_powers(rng, keys),
            signed_powers(rng, (tokens, heads)),
            rng.integers(0, keys // 2 + 1, tokens, np.int32),
            rng.integers(keys // 4, keys + 1, tokens, np.int32),
        )

    def __iter__(self):
        return iter((self.q, self.k, self.k_scale, self.weights, self.starts, self.ends))

    def logits(self, outside=-np.inf):
        return reference(*self, outside)


@dataclass
class Paged:
    q: np.ndarray
    k: np.ndarray
    k_scale: np.ndarray
    weights: np.ndarray
    context_lens: np.ndarray
    block_table: np.ndarray

    @classmethod
    def draw(cls, lengths, queries=1, heads=5, depth=32, page=64, *, seed=0):
        """All beyond a context is garbage: keys, scales, pages and the table's entries."""
        rng = np.random.default_rng([seed, len(lengths), queries, heads, depth, page])
        lengths = np.array(lengths, np.int32)
        batch, counts = len(lengths), -(-lengths // page)
        pages, width = counts.sum() + 2, counts.max(initial=0) + 1
        k = np.full((pages, page, depth), np.nan, E4M3)
        k_scale = rng.choice(np.float32([np.nan, np.inf, 3e38]), (pages, page))
        table = rng.choice(np.int32([-1, 0, pages, 2**31 - 1, -(2**31)]), (batch, width))
        table[np.arange(width) < counts[:, None]] = 1 + rng.permutation(pages - 2)
        sequences, keys = np.nonzero(np.arange(width * page) < lengths[:, None])
        used = table[sequences, keys // page], keys % page
        k[used] = small_integers(rng, (len(keys), depth), E4M3)
        k_scale[used] = signed_powers(rng, len(keys))
        context_lens = rng.integers(0, lengths[:, None] + 1, (batch, queries), np.int32)
        context_lens[np.arange(batch), rng.integers(0, queries, batch)] = lengths
        q = small_integers(rng, (batch, queries, heads, depth), E4M3)
        return cls(q, k, k_scale, signed_powers(rng, (batch * queries, heads)), context_lens, table)

    def cache(self):
        pages, page, depth = self.k.shape
        parts = self.k.reshape(pages, page * depth).view(np.uint8), self.k_scale.view(np.uint8)
        return np.concatenate(parts, axis=1).reshape(pages, page, 1, depth + 4)

    def __iter__(self):
        return iter((self.q, self.cache(), self.weights, self.context_lens, self.block_table))

    def logits(self, outside=-np.inf):
        """A page outside the cache holds zeros."""
        (batch, queries), (pages, page, depth) = self.context_lens.shape, self.k.shape
        k = np.concatenate([self.k, np.zeros((1, page, depth), E4M3)])
        k_scale = np.concatenate([self.k_scale, np.zeros((1, page), np.float32)])
        table = np.where(self.block_table.view(np.uint32) < pages, self.block_table, pages)
        logits = np.empty((batch * queries, table.shape[1] * page))
        for b, (q, own, ends) in enumerate(zip(self.q, table, self.context_lens, strict=True)):
            rows = slice(b * queries, (b + 1) * queries)
            keys = k[own].reshape(-1, depth), k_scale[own].ravel()
            with np.errstate(invalid="ignore"):
                logits[rows] = reference(q, *keys, self.weights[rows], 0 * ends, ends, outside)
        return logits
