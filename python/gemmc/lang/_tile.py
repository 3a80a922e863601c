"""The traced value, and its operators."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from .._errors import CompileError
from . import _trace
from ._dtypes import DType, as_dtype
from ._padding import Edges

if TYPE_CHECKING:
    from ._blocks import Block

Shape = tuple[int, ...]
Axes = tuple["Block | None", ...]

# Methods of NumPy's arrays and PyTorch's tensors, as a kernel spells them.
_SPELLINGS = {
    **dict.fromkeys(("astype", "float", "half", "bfloat16"), "x.to(dtype)"),
    **{name: f"g.{name}(x)" for name in ("abs", "exp", "log", "relu", "sigmoid", "sqrt", "tanh")},
    "amax": "x.max(axis)",
    "amin": "x.min(axis)",
    "mean": "x.sum(axis) / count",
    "permute": "x.transpose(order)",
    "unsqueeze": "x[:, None]",
    "view": "x.reshape(shape)` or `x.bitcast(dtype)",
}


# NumPy turns `scalar * tile` into one of these functions, and not into a reflected operator.
_REFLECTIONS = {
    "add": "radd",
    "subtract": "rsub",
    "multiply": "rmul",
    "divide": "rtruediv",
    "floor_divide": "rfloordiv",
    "remainder": "rmod",
    "power": "rpow",
    "bitwise_and": "rand",
    "bitwise_or": "ror",
    "bitwise_xor": "rxor",
    "left_shift": "rlshift",
    "right_shift": "rrshift",
    "equal": "eq",
    "not_equal": "ne",
    "less": "gt",
    "less_equal": "ge",
    "greater": "lt",
    "greater_equal": "le",
}


def _foreign(library: str, function: str = "where") -> CompileError:
    example = _SPELLINGS.get(function, "g.where(mask, x, y)")
    return _trace.error(
        f"{library} cannot work on a tile; use gemmc's functions, as in `{example}`"
    )


def type_text(dtype: DType, shape: Sequence[int]) -> str:
    return f"tensor<{'x'.join(map(str, shape))}x{dtype._mlir}>" if shape else dtype._mlir


def _operator(name: str, reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Tile, other: Any) -> Any:
        if hasattr(other, "_shifted"):
            return NotImplemented
        x, y = (other, self) if reflected else (self, other)
        return _arithmetic.binary(name, x, y)

    return method


def _comparison(name: str) -> Callable[[Any, Any], Any]:
    return lambda self, other: _arithmetic.compare(name, self, other)


class NotAMask:
    """What `==` gives for a block or a tensor. Python may test it, but no kernel can use it."""

    def __init__(self, truth: bool, advice: str) -> None:
        self._truth, self._as_operand = truth, advice

    def __bool__(self) -> bool:
        return self._truth

    def __repr__(self) -> str:
        return "a comparison of Python objects"


class NotATile:
    """A block or a tensor, which is easily taken for a tile. Its operators say what to write."""

    _as_operand: str
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Any:
        return NotAMask(self is other, self._as_operand)

    def __ne__(self, other: object) -> Any:
        return NotAMask(self is not other, self._as_operand)

    def _refuse(self, *_: object) -> Any:
        raise _trace.error(f"expected a tile or a number, not {self!r}; {self._as_operand}")

    __lt__ = __le__ = __gt__ = __ge__ = __neg__ = __matmul__ = __truediv__ = _refuse
    __mul__ = __rmul__ = __rsub__ = __mod__ = _refuse


class Tile:
    """A value inside a kernel: an array of static shape, or a scalar if its shape is `()`.

    Indexing a tensor gives one. It can itself be indexed by None, and by integers and slices that
    are known while tracing. Its operators are `+ - * /`, `**` by a small integer, and comparisons.
    Integers also have `// % << >>` and `cdiv`, and integers and masks have `& | ^ ~`.

    Floats are computed in f32, and integers in i32 or i64, whatever they were loaded as. Integer
    arithmetic wraps, and a division by zero gives any value.

    Attributes:
        dtype: The type of its elements.
        shape: A tuple of Python integers.
    """

    __module__ = "gemmc"

    def __init__(
        self, name: str, dtype: DType, shape: Shape, axes: Axes = (), edges: Edges = ()
    ) -> None:
        self.dtype = dtype
        self.shape = shape
        self._name = name
        # The block that each dimension runs along, where known. Broadcasting lines these up.
        self._axes = axes or (None,) * len(shape)
        self._edges = edges
        self._scope = _trace.current().scope
        self._made = _trace.here()
        self._line: _trace.Line | None = None
        self._in_flight = False
        # For an integer scalar: a known factor, how the host could compute it from arguments,
        # whether it is known not to be negative, and the loops' indices that it is computed from.
        self._multiple = 1
        self._formula: Hashable = None
        self._is_natural = False
        self._loops: frozenset[str] = frozenset()
        # Together these spot `m.start + iota(m.size)`, which runs along `m` as `m.indices` does.
        self._is_iota = False
        self._start_of: Block | None = None
        # What `.T` or `dot` made this from, which lets a later operation absorb it.
        self._transposes: Tile | None = None
        self._add_to: Callable[[Tile], Tile] | None = None

    def _read(self) -> Tile:
        """The present value, once it is known to be usable here."""
        _trace.check_visible(self._scope, "this value", self._made)
        return self

    def _check_subtraction(self, other: Tile) -> None:
        """Only a variable has a slip to look for."""

    @property
    def _ssa(self) -> str:
        value = self._read()
        if value._line:
            value._line.needed = True
        return value._name

    @property
    def _type(self) -> str:
        text = type_text(self.dtype, self.shape)
        return f"!tile.in_flight<{text}>" if self._in_flight else text

    def __repr__(self) -> str:
        text = f"{self.dtype}{list(self.shape) if self.shape else ''}"
        return f"{text} in flight" if self._in_flight else text

    def __bool__(self) -> NoReturn:
        raise _trace.error(
            "Python cannot branch on a value that is known only when the kernel runs; "
            "use `when` or `where`, and `&`, `|` and `~` for `and`, `or` and `not`; "
            "for a loop, write `while holds(...)`"
        )

    def __index__(self) -> NoReturn:
        raise _trace.error(
            "Python needs a number here, but this value is known only when the kernel runs; "
            "loop over it with `steps`, and use gemmc's functions on it"
        )

    __float__ = __int__ = __index__

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise _foreign("NumPy")

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: object) -> Any:
        name, left = ufunc.__name__, inputs[0]
        if name not in _REFLECTIONS or method != "__call__" or options or isinstance(left, Tile):
            raise _foreign("NumPy", name)
        # For a comparison, NumPy has by now made its scalar into an array.
        scalar = left[()] if getattr(left, "shape", None) == () else left
        return getattr(self, f"__{_REFLECTIONS[name]}__")(scalar)

    @classmethod
    def __torch_function__(cls, function: Any, *_: object, **__: object) -> NoReturn:
        raise _foreign("PyTorch", function.__name__)

    if not TYPE_CHECKING:  # It would hide every misspelt name from the type checker.

        def __getattr__(self, name: str) -> NoReturn:
            advice = f"; write `{_SPELLINGS[name]}`" if name in _SPELLINGS else ""
            raise AttributeError(f"a tile has no `{name}`{advice}")

    def __hash__(self) -> NoReturn:
        raise _trace.error("a value known only when the kernel runs cannot be a key")

    def __iter__(self) -> NoReturn:
        raise _trace.error("a tile cannot be iterated over; slice it")

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise _trace.error("part of a tile cannot be assigned; build a new one with `where`")

    def __getitem__(self, key: Any) -> Tile:
        return _shapes.index(_arithmetic.operand(self), key)

    __add__, __radd__ = _operator("+"), _operator("+", True)
    __sub__, __rsub__ = _operator("-"), _operator("-", True)
    __mul__, __rmul__ = _operator("*"), _operator("*", True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", True)
    __mod__, __rmod__ = _operator("%"), _operator("%", True)
    __and__, __rand__ = _operator("&"), _operator("&", True)
    __or__, __ror__ = _operator("|"), _operator("|", True)
    __xor__, __rxor__ = _operator("^"), _operator("^", True)
    __lshift__, __rlshift__ = _operator("<<"), _operator("<<", True)
    __rshift__, __rrshift__ = _operator(">>"), _operator(">>", True)
    __eq__, __ne__ = _comparison("eq"), _comparison("ne")
    __lt__, __le__ = _comparison("lt"), _comparison("le")
    __gt__, __ge__ = _comparison("gt"), _comparison("ge")

    def __neg__(self) -> Tile:
        return _arithmetic.negate(self)

    def __pos__(self) -> Tile:
        return _arithmetic.operand(self)

    def __invert__(self) -> Tile:
        return _arithmetic.binary("^", self, True if self.dtype._bits == 1 else -1)

    def __abs__(self) -> Tile:
        return _arithmetic.absolute(self)

    def __pow__(self, exponent: int) -> Tile:
        if not isinstance(exponent, int) or not 1 <= exponent <= 16:
            raise _trace.error(
                "an exponent must be an integer from 1 to 16; see `sqrt`, `rsqrt` and `exp2`"
            )
        value = _arithmetic.operand(self)
        return value if exponent == 1 else _arithmetic.binary("*", value ** (exponent - 1), value)

    def __rpow__(self, base: object) -> NoReturn:
        raise _trace.error("an exponent must be known at compile time; see `exp` and `exp2`")

    def __matmul__(self, other: Any) -> Tile:
        from ._dot import dot

        return dot(self, other)

    @staticmethod
    def _cdiv(x: Any, y: Any) -> Tile:
        return _arithmetic.binary("cdiv", x, y)

    def to(self, dtype: Any) -> Tile:
        """Converts the elements. Floats round to nearest, and saturate in FP8.

        A float truncates to an integer. Beyond the range it gives the nearest i32 or i64, and i8
        takes the low byte of the i32. Constants convert as loaded values do. Nothing converts to
        e8m0 or to 4 bits.
        """
        return _arithmetic.convert(_arithmetic.operand(self), as_dtype(dtype))

    def bitcast(self, dtype: Any) -> Tile:
        """The same bits, as elements of another dtype of the same width."""
        return _arithmetic.bitcast(_arithmetic.operand(self), as_dtype(dtype))

    @property
    def T(self) -> Tile:
        """The tile with its dimensions reversed."""
        return self.transpose(*reversed(range(len(self.shape))))

    def transpose(self, *order: int) -> Tile:
        """Dimension `d` of the result is dimension `order[d]` of this tile."""
        return _shapes.transpose(_arithmetic.operand(self), order)

    def reshape(self, *shape: Any) -> Tile:
        """The same elements in row-major order. One size may be -1.

        A block in `shape` gives its size, and says that the dimension runs along it.
        """
        return _shapes.reshape(_arithmetic.operand(self), _shapes.unpacked(shape))

    def sum(self, axis: Any = None, *, keepdims: bool = False, where: Any = None) -> Tile:
        """Adds along a dimension or block, or all of them, leaving out the padding.

        It also leaves out the elements for which `where` is false. A sum of nothing is 0. The
        result keeps at least one dimension, of size 1.

        After a `reshape` merges a dimension that has padding with another, or a `concat` joins
        along one, a reduction over it is refused. It is accepted if it has `where`, or if another
        `reshape` has split that dimension off from those after it, and no loop has carried the tile
        in between.
        """
        return _shapes.reduce("sum", self, axis, keepdims, where)

    def max(self, axis: Any = None, *, keepdims: bool = False, where: Any = None) -> Tile:
        """As `sum`, for the greatest element. Of nothing, it is the type's least value."""
        return _shapes.reduce("max", self, axis, keepdims, where)

    def min(self, axis: Any = None, *, keepdims: bool = False, where: Any = None) -> Tile:
        """As `sum`, for the least element. Of nothing, it is the type's greatest value."""
        return _shapes.reduce("min", self, axis, keepdims, where)

    def cumsum(self, axis: Any = None) -> Tile:
        """Running sums along a dimension or block, leaving out the padding.

        Each element is included in its own sum. A vector needs no `axis`.
        """
        return _scans.cumsum(_arithmetic.operand(self), axis)

    def item(self) -> Tile:
        """The one element of a tile, as a scalar; 0 if that element is padding.

        Such a tile also serves as it is wherever only a scalar could: as a condition, a bound, a
        start or a scalar variable's value. As an index it gathers, so write `x[top.item()]` there.

        Only the warps that compute tiles know such a scalar. A load that it steers is therefore not
        fetched ahead, which gets a warning if the load feeds a dot, and the kernel cannot have
        `split_k`. A scalar that is loaded from memory has neither limit.
        """
        return _shapes.item(_arithmetic.operand(self))


def emit(text: str, dtype: DType, shape: Shape, axes: Axes = (), edges: Edges = ()) -> Tile:
    """Writes an operation, and returns its result."""
    trace = _trace.current()
    trace.open.check_tile(shape)
    tile = Tile(trace.fresh_name(), dtype, shape, axes, edges)
    tile._line = trace.write(f"{tile._name} = {text}", tile._made)
    return tile


def deferred(tile: Tile) -> Tile:
    """Keeps the operation that just made `tile` out of the text until the tile is used."""
    if tile._line:
        tile._line.needed = False
    return tile


# These build on Tile, and its methods on them.
from . import _arithmetic, _scans, _shapes  # noqa: E402
