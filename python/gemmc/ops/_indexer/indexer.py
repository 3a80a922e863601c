"""The lightning indexer: out[t, j] = k_scale[j] * sum_h weights[t, h] * relu(q[t, h] . k[j]).

Tokens that share their keys form a *group*. `balance` cuts the groups' tiles of keys into equal
shares, `logits` or `paged_logits` computes one share in each CTA, and `fill` writes the rest.
"""

# A kernel's annotations are shapes, which are not Python types.
# mypy: disable-error-code="valid-type, name-defined, type-arg, index, misc, attr-defined"

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import gemmc as g

T, S, B, ROWS, PAGES, WIDTH, CUTS = (
    g.Size(name, dynamic=True) for name in ("T", "S", "B", "ROWS", "pages", "width", "CUTS")
)
Q, H, D, PAGE = g.Size("Q"), g.Size("H"), g.Size("D"), g.Size("page")
MAX_KEYS = g.Size("max_keys", dynamic=True)
real = g.f32 | g.bf16 | g.f16
result = g.f32 | g.bf16

KEYS = 64
"""Keys in a tile: wgmma's rows."""
_USUAL_ROWS, _USUAL_TILES = 65536, 64
"""For the cost model: the tokens or sequences of a call, and the tiles of keys that each has."""
_ROUND = 8
"""wgmma deals each 8 columns to four lanes, two to a lane."""


class Tiling(NamedTuple):
    warpgroups: int
    tokens: int
    """For each warpgroup: 1, 2, 4 or 8."""
    heads: int
    """In one pass. With `tokens` they make up to 256 columns, a multiple of 8 in each piece."""
    pieces: int = 1
    """MMAs among which the heads of a pass are split, so that one runs while another is summed."""

    @property
    def group(self) -> int:
        return self.warpgroups * self.tokens


class _Ranges:
    """Each token's keys. `ends` is [T], or [B, Q], where a group stays inside one sequence."""

    def __init__(self, starts: Any, ends: Any, limit: Any, group: int) -> None:
        self.starts, self.ends, self.limit, self.size = starts, ends, limit, group
        self.is_batched = len(ends.shape) == 2
        self.per_sequence = g.cdiv(ends.shape[-1], group)
        self.groups = self.per_sequence * (ends.shape[0] if self.is_batched else 1)

    def token(self, group: Any, member: Any) -> tuple[Any, ...]:
        if not self.is_batched:
            return (group * self.size + member,)
        return group // self.per_sequence, group % self.per_sequence * self.size + member

    def row(self, token: tuple[Any, ...]) -> Any:
        return token[0] * self.ends.shape[1] + token[1] if self.is_batched else token[0]

    def keys(self, token: tuple[Any, ...]) -> tuple[Any, Any]:
        """0 <= start <= end <= limit. A token past the last has no keys."""
        end = g.clamp(self.ends[token], 0, self.limit)
        return 0 if self.starts is None else g.clamp(self.starts[token], 0, end), end

    def tiles(self, group: Any) -> tuple[Any, Any]:
        """The first and the count of the tiles that a group, or a tile of groups, needs."""
        spans = [self.keys(self.token(group, member)) for member in range(self.size)]
        if self.starts is None:
            return 0, g.cdiv(functools.reduce(g.maximum, [end for _, end in spans]), KEYS)
        low = functools.reduce(g.minimum, [g.where(s < e, s, self.limit) for s, e in spans])
        high = functools.reduce(g.maximum, [g.where(s < e, e, 0) for s, e in spans])
        return low // KEYS, g.maximum(g.cdiv(high, KEYS) - low // KEYS, 0)


@g.kernel(schedule=g.Schedule(warpgroups=2))
def balance(
    starts: g.unaligned(g.i32[T]) | None,
    ends: g.unaligned(g.i32[T]) | None,
    context_lens: g.unaligned(g.i32[B, Q]) | None,
    limit: g.i32,
    cuts: g.unaligned(g.i32[2, CUTS]),
    *,
    GROUP: int,
    SETUP: int,
) -> None:
    """Share i starts at tile cuts[1, i] of group cuts[0, i]. Starting a group costs SETUP tiles.

    Each item sums all the costs for itself, and places the cuts that fall among its own groups.
    So no item waits for another.
    """
    ranges = _Ranges(starts, context_lens if ends is None else ends, limit, GROUP)
    own, step = 32, max(256, 1024 // GROUP)

    def cost_of(groups: Any) -> Any:
        return g.where(groups < ranges.groups, ranges.tiles(groups)[1] + SETUP, 0)

    for item, cut in g.work(g.cdiv(ranges.groups, own), g.blocks(CUTS, 256)):
        first = item * own
        costs = cost_of(first + g.iota(own))[None, :]
        before, total = g.var(g.full(step, 0)), g.var(g.full(step, 0))
        for number in g.steps(g.cdiv(ranges.groups, step)):
            groups = number * step + g.iota(step)
            cost = cost_of(groups)
            before += g.where(groups < first, cost, 0)
            total += cost
        target = cut.indices * g.cdiv(total.sum(), CUTS) - before.sum()
        running = g.where(g.iota(own)[None, :] <= g.iota(own)[:, None], costs, 0).sum(axis=1)
        is_passed = running[None, :] <= target[:, None]
        passed = g.where(is_passed, 1, 0).sum(axis=1)
        left = target - g.where(is_passed, costs, 0).sum(axis=1)
        is_own = (target >= 0) & ((passed < own) | (first + own >= ranges.groups))
        place = g.where(is_own, cut.indices, -1)
        cuts[0, place] = g.minimum(first + passed, ranges.groups)
        cuts[1, place] = g.maximum(left - SETUP, 0)


@g.kernel(schedule=g.Schedule(warpgroups=1, ctas_per_sm=8))
def fill(
    starts: g.unaligned(g.i32[T]) | None,
    ends: g.unaligned(g.i32[T]) | None,
    context_lens: g.unaligned(g.i32[B, Q]) | None,
    limit: g.i32,
    out: g.unaligned(result[ROWS, S]),
    *,
    FROM_START: bool = False,
) -> None:
    """Writes -inf outside each token's keys."""
    ranges = _Ranges(starts, context_lens if ends is None else ends, limit, 1)
    for row, part in g.work(ROWS, g.blocks(S, 16384)):
        start, end = ranges.keys(ranges.token(row, 0))
        if FROM_START:
            start, end = 0, end - start
        stop = g.minimum(part.start + part.size, S)
        for keys in g.steps(g.minimum(start, stop), 128, start=part.start):
            out[row, keys] = -math.inf
        for keys in g.steps(stop, 128, start=g.maximum(end, part.start)):
            out[row, keys] = -math.inf


class _Queries:
    """One pass of a group's heads, as wgmma's columns.

    Each 8 columns, a *round*, hold a few heads of every token of a warpgroup. So a lane keeps to
    its own tokens, and the sum over heads stays in its registers.
    """

    def __init__(
        self, q: Any, weights: Any, ranges: _Ranges, group: Any, first: Any, tiling: Tiling
    ) -> None:
        warpgroups, tokens, count, pieces = self.tiling = tiling
        self.rounds = count * tokens // _ROUND // pieces
        token, heads = ranges.token(group, 0), g.span(first, count)
        split = warpgroups, tokens, pieces, self.rounds, _ROUND // tokens
        own = weights[g.span(ranges.row(token), tiling.group), heads]
        self.weights = own.to(g.f32).reshape(split).transpose(2, 0, 3, 1, 4)
        if tiling.group == 1:
            self.q = q[(*token, heads)]
        else:
            rows = q[(*token[:-1], g.span(token[-1], tiling.group), heads)]
            self.q = rows.reshape(*split, -1).transpose(2, 0, 3, 1, 4, 5).reshape(-1, q.shape[-1])

    def weigh(self, k: Any) -> Any:
        """Twice the weighted sum over heads, as [KEYS, group]."""
        width, total = self.q.shape[0] // self.tiling.pieces, None
        for piece in range(self.tiling.pieces):
            scores = g.dot(k, self.q[piece * width : (piece + 1) * width].T)
            scores = scores.reshape(KEYS, *self.weights.shape[1:])
            for i in range(self.rounds):
                score, weight = scores[:, :, i], self.weights[piece : piece + 1, :, i]
                # Twice the ReLU: a maximum issues at half the rate of a sum, and abs is free.
                twice = score + g.abs(score)
                total = twice * weight if total is None else g.fma(twice, weight, total)
        assert total is not None
        return total.sum(axis=3).reshape(KEYS, self.tiling.group)


def _compute_shares(
    q: Any,
    weights: Any,
    ranges: _Ranges,
    load_keys: Callable[[Any, Any], tuple[Any, Any]],
    mask: Any,
    out: Any,
    cuts: Any,
    tiling: Tiling,
    from_start: bool = False,
    parts: int | None = None,
) -> None:
    """`load_keys(group, tile)` gives a tile's keys, [KEYS, D], and their scales, [KEYS, 1].

    With `parts`, the cuts name sequences instead of groups, and that many CTAs divide each share.
    """
    heads, shares = q.shape[-2], cuts.shape[1]
    unit = ranges.per_sequence if parts else 1
    has_one_pass = heads <= tiling.heads

    def compute(group: Any, low: Any, high: Any) -> None:
        resident = _Queries(q, weights, ranges, group, 0, tiling) if has_one_pass else None
        tokens = ranges.token(group, g.iota(tiling.group)[None, :])
        start, end = ranges.keys(tokens)
        for tile in g.steps(g.expect(high, _USUAL_TILES), start=g.expect(low, 0)):
            k, scale = load_keys(group, tile)
            if resident:
                twice = resident.weigh(k)
            else:
                twice = g.var(g.full((KEYS, tiling.group), 0.0))
                for block in g.steps(heads, tiling.heads):
                    twice += _Queries(q, weights, ranges, group, block.start, tiling).weigh(k)
            values, keys = twice * (scale * 0.5), g.span(tile * KEYS, KEYS)
            if mask is not None:
                values += mask[g.span(group * tiling.group, tiling.group), keys].T
            key = keys.indices[:, None]
            is_wanted = key < end if ranges.starts is None else (start <= key) & (key < end)
            column = key - start if from_start else key
            out[ranges.row(tokens), g.where(is_wanted, column, -1)] = values

    def cut(share: Any) -> tuple[Any, Any]:
        """The shares go from the first group to past the last, so any cuts cover every tile."""
        is_inner = (share > 0) & (share < shares)
        group = g.where(share == 0, 0, ranges.groups)
        group = g.where(is_inner, g.clamp(cuts[0, share] * unit, 0, ranges.groups), group)
        return group, g.where(is_inner, g.maximum(cuts[1, share], 0), 0)

    # Shares are equal whatever the sizes, so the best tiling is the one with the most throughput.
    # The cost model is therefore always told of one large problem, with a share for each group.
    g.expect(q.shape[0], _USUAL_ROWS)
    g.expect(out.shape[1], _USUAL_TILES * KEYS)
    for item in g.work(g.expect(shares * (parts or 1), ranges.groups)):
        share = item % shares if parts else item
        (first, skipped), (last, kept) = cut(share), cut(share + 1)
        stop = g.minimum(last + unit, ranges.groups)
        for group in g.steps(g.expect(stop, 1), start=g.expect(first, 0)):
            origin, count = ranges.tiles(group)
            low = g.where(group // unit * unit == first, skipped, 0)
            high = g.where(group // unit * unit == last, g.minimum(kept, count), count)
            if parts:
                # Each group starts at another part, so that short ones are spread over all.
                part, length = (item // shares + group) % parts, g.maximum(high - low, 0)
                low, high = low + length * part // parts, low + length * (part + 1) // parts
            with g.when(low < high):
                compute(group, origin + low, origin + high)


def _contiguous(from_start: bool) -> g.Kernel:
    @g.kernel
    def logits(
        q: g.e4m3[T, H, D],
        k: g.e4m3[S, D],
        k_scale: g.f32[S],
        weights: real[T, H],
        starts: g.unaligned(g.i32[T]),
        ends: g.unaligned(g.i32[T]),
        mask: real[T, S] | None,
        out: g.unaligned(result[T, MAX_KEYS if from_start else S]),
        cuts: g.unaligned(g.i32[2, CUTS]),
        *,
        TILING: Tiling,
    ) -> None:
        def load_keys(group: Any, tile: Any) -> tuple[Any, Any]:
            keys = g.span(tile * KEYS, KEYS)
            return k[keys, :], k_scale[keys][:, None]

        g.expect(S, _USUAL_TILES * KEYS)
        ranges = _Ranges(starts, ends, k.shape[0], TILING.group)
        _compute_shares(q, weights, ranges, load_keys, mask, out, cuts, TILING, from_start)

    return logits


logits, logits_from_start = _contiguous(False), _contiguous(True)
"""The second begins each row of `out` at its token's first key."""


@g.kernel
def paged_logits(
    q: g.e4m3[B, Q, H, D],
    k: g.e4m3[PAGES, PAGE, D],
    k_scale: g.f32[PAGES, PAGE],
    weights: real[B * Q, H],
    context_lens: g.unaligned(g.i32[B, Q]),
    block_table: g.unaligned(g.i32[B, WIDTH]),
    limit: g.i32,
    out: g.unaligned(result[B * Q, S]),
    cuts: g.unaligned(g.i32[2, CUTS]),
    *,
    TILING: Tiling,
    PARTS: int | None = None,
) -> None:
    g.expect(PAGES, _USUAL_ROWS * _USUAL_TILES * KEYS // int(PAGE))
    ranges = _Ranges(None, context_lens, limit, TILING.group)

    def load_keys(group: Any, tile: Any) -> tuple[Any, Any]:
        sequence, size = ranges.token(group, 0)[0], k.shape[1]
        if size % KEYS == 0:
            tiles = size // KEYS
            page, slots = block_table[sequence, tile // tiles], g.span(tile % tiles * KEYS, KEYS)
            return k[page, slots, :], k_scale[page, slots][:, None]

        def place(rows: Any) -> tuple[Any, Any]:
            key = tile * KEYS + rows
            return block_table[sequence, key // size], key % size

        # Different threads want the keys and the scales, so each looks its pages up for itself.
        return k[place(g.iota(KEYS))], k_scale[place(g.iota(KEYS)[:, None])]

    _compute_shares(q, weights, ranges, load_keys, None, out, cuts, TILING, parts=PARTS)
