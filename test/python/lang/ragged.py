"""What the DSL's page says of ragged tiles, variables and stores, in NumPy, for one item at a time.

The compiler works out at trace time which padding a tile may have. Here each tile simply carries
its masks as it runs.
"""

from dataclasses import dataclass, field

import numpy as np

IDENTITY = {"sum": 0, "max": -np.inf, "min": np.inf}


@dataclass(frozen=True)
class Cut:
    """Which elements along `dim` are real. With no `dim`, `real` says it for the whole tile."""

    dim: int | None
    real: np.ndarray
    in_loop: bool = False
    """Whether its block was made inside a loop, which the variables outlive."""

    def at(self, dim, real=None):
        return Cut(dim, self.real if real is None else real, self.in_loop)


@dataclass(frozen=True)
class Run:
    """A block as it runs."""

    start: int
    size: int
    stop: int | None
    in_loop: bool = False
    table: np.ndarray | None = None
    """For a gather or a scatter, one more than the coordinate that each of its own stands for."""

    @property
    def coordinates(self):
        own = self.start + np.arange(self.size)
        if self.table is None:
            return own
        return load(self.table, [Run(self.start, self.size, None)]).values.astype(int) - 1

    def cut(self, dim):
        stop = np.inf if self.stop is None else self.stop
        return Cut(dim, self.start + np.arange(self.size) < stop, self.in_loop)


@dataclass(frozen=True)
class Tile:
    values: np.ndarray
    cuts: tuple = ()

    def real(self, cuts=None):
        mask = np.ones(self.values.shape, bool)
        for cut in self.cuts if cuts is None else cuts:
            mask &= cut.real.reshape([-1 if d == cut.dim else 1 for d in range(mask.ndim)])
        return mask

    def spread(self, positions, shape):
        """Broadcasts to `shape`, with the tile's own dimensions at `positions`."""
        sizes = dict(zip(positions, self.values.shape, strict=True))
        values = self.values.reshape([sizes.get(d, 1) for d in range(len(shape))])
        dims = [d if d is not None and sizes[d] == shape[d] else None for d in (*positions, None)]
        cuts = tuple(cut.at(dims[-1 if cut.dim is None else cut.dim]) for cut in self.cuts)
        return Tile(np.broadcast_to(values, shape), cuts)

    def _without(self, dim, values, cuts):
        moved = [c.at(c.dim - 1) if c.dim is not None and c.dim > dim else c for c in cuts]
        return Tile(np.atleast_1d(values), tuple(moved))

    def reduce(self, how, dim):
        crossed = [cut for cut in self.cuts if cut.dim in (dim, None)]
        values = getattr(np.where(self.real(crossed), self.values, IDENTITY[how]), how)(dim)
        return self._without(dim, values, [c for c in self.cuts if c.dim != dim and values.ndim])

    def row(self, index):
        cuts = [c.at(None, c.real[index : index + 1]) if c.dim == 0 else c for c in self.cuts]
        return self._without(0, self.values[index], cuts)

    def rows(self, part):
        cuts = tuple(cut.at(0, cut.real[part]) if cut.dim == 0 else cut for cut in self.cuts)
        return Tile(self.values[part], cuts)


def elementwise(function, *tiles):
    with np.errstate(invalid="ignore"):
        values = function(*(tile.values for tile in tiles))
    # One copy of each, or a variable that is added to itself would double them in every iteration.
    cuts = {(c.dim, c.real.tobytes(), c.in_loop): c for tile in tiles for c in tile.cuts}
    return Tile(np.asarray(values, float), tuple(cuts.values()))


def _places(array, coordinates):
    grid = np.broadcast_arrays(*np.ix_(*coordinates))
    inside = [(place >= 0) & (place < n) for place, n in zip(grid, array.shape, strict=True)]
    return grid, np.all(inside, axis=0)


def load(array, runs):
    grid, inside = _places(array, [run.coordinates for run in runs])
    values = np.where(inside, array[tuple(place * inside for place in grid)].astype(float), 0)
    return Tile(values, tuple(run.cut(dim) for dim, run in enumerate(runs)))


class Variable:
    def __init__(self, tile):
        self.tile, self.own = tile, tile.cuts

    def set(self, new):
        passing = [cut for cut in new.cuts if cut.in_loop]
        if passing:
            keep = Tile(new.real(passing))
            new = elementwise(np.where, keep, new, self.tile)
        self.tile = Tile(new.values, (*self.own, *(cut for cut in new.cuts if not cut.in_loop)))


@dataclass
class Output:
    """A tensor that is stored to. NaN stands for an element that was given padding."""

    array: np.ndarray
    is_loaded: bool = False
    stores: dict = field(default_factory=dict)
    """For each item, the places and values of its stores."""

    def __post_init__(self):
        self.before, self.expected = self.array.astype(float), self.array.astype(float)

    def store(self, item, coordinates, cuts, tile):
        grid, inside = _places(self.array, coordinates)
        inside &= tile.real(cuts)
        places = tuple(place[inside] for place in grid)
        values = np.where(tile.real(), tile.values, np.nan)[inside]
        self.expected[places] = values
        self.stores.setdefault(item, []).append((places, values))

    def combine(self, function, coordinates, cuts, tile):
        grid, inside = _places(self.array, coordinates)
        tile = Tile(np.broadcast_to(tile.values, inside.shape), (*tile.cuts, *cuts))
        inside &= tile.real()
        function.at(self.expected, tuple(place[inside] for place in grid), tile.values[inside])

    def has_race(self):
        """True or False; or None if that depends on what the padding holds."""
        items = np.zeros(self.array.shape, int)
        low, high = np.full(items.shape, np.inf), np.full(items.shape, -np.inf)
        for stores in self.stores.values():
            touched = np.zeros(items.shape, bool)
            for places, values in stores:
                touched[places] = True
                low[places] = np.minimum(low[places], values)
                high[places] = np.maximum(high[places], values)
            items += touched
        shared = items > 1
        if (shared & (self.is_loaded | (low < high))).any():
            return True
        # Zeros of either sign count as equal here, but not in memory.
        return None if (shared & (np.isnan(low) | (low == 0))).any() else False
