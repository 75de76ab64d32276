"""The methods that arrays share with their stand-ins in a fused function."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, Self, SupportsIndex, TypeVar, overload

import numpy as np

from .._dtypes import DType, DTypeLike, bytes_for, is_from_ml_dtypes
from .._layout import Layout, LayoutLike
from .._layout.errors import IntsLike, as_axes, as_shape, normalize_axes
from .._program.replay import replayed, replayed_with_numbers
from .operators import Operators

_T = TypeVar("_T")
_Result = TypeVar("_Result", covariant=True)


class Functions:
    """Those that methods call. They lie above these classes, so `_functions` enters them here."""

    operate: Callable[..., Any]  # a ufunc, its operands, and perhaps an `out`
    array_ufunc: Callable[[np.ufunc, str, tuple[Any, ...], dict[str, Any]], Any]
    route: Callable[[Callable[..., Any], tuple[type, ...]], Callable[..., Any]]
    delegate: Callable[..., Any]  # a function of NumPy's, and its arguments


dispatch = Functions()


class _Bound(Protocol[_Result]):
    def __call__(self, *args: Any, **kwargs: Any) -> _Result: ...


class _Method(Protocol):
    @overload
    def __get__(self, instance: None, owner: type) -> _Bound[Any]: ...
    @overload
    def __get__(self, instance: _T, owner: type) -> _Bound[_T]: ...


def _numpy(function: Callable[..., Any], numbers: int = 0) -> _Method:
    """The method that does what NumPy's function does with the array as its first argument."""

    def method(self: "Methods", *args: Any, **kwargs: Any) -> Any:
        return self.__array_function__(function, (), (self, *args), kwargs)

    method.__name__ = method.__qualname__ = function.__name__
    method.__doc__ = f"`numpy.{function.__name__}` of this array. It also takes `layout=`."
    return replayed(method, numbers)


class Methods(Operators):
    __slots__ = ()
    __array_priority__ = 0.0  # ndarray's; Dask's tensordot reads it without a default

    if TYPE_CHECKING:  # each class has its own

        @property
        def shape(self) -> tuple[int, ...]: ...
        @property
        def dtype(self) -> DType: ...
        @property
        def ndim(self) -> int: ...
        @property
        def size(self) -> int: ...
        @property
        def device(self) -> str: ...
        def __setitem__(self, key: Any, value: Any) -> None: ...
        def to(
            self,
            layout: LayoutLike | None = None,
            dtype: DTypeLike | None = None,
            *,
            copy: bool | None = None,
        ) -> Self: ...
        def _viewed(
            self, change: Callable[..., Layout], *args: Any, readonly: bool = False
        ) -> Self:
            """`change(layout, *args)` gives the view's layout. The arguments are hashable."""

    @replayed_with_numbers()
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Lets NumPy's ufuncs take Arrays and return them."""
        return dispatch.array_ufunc(ufunc, method, args, kwargs)

    def __array_function__(
        self, function: Callable[..., Any], types: Any, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Lets NumPy's functions take Arrays and return them."""
        # Not replayed itself, for only the function knows which of its numbers are operands.
        return dispatch.route(function, tuple(types))(*args, **kwargs)

    # Facts

    @property
    def itemsize(self) -> int:
        """The bytes of one element. It is 1 for packed ones, as it is in NumPy."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes of all elements. `storage.nbytes` counts padding and gaps too."""
        return bytes_for(self.size, self.dtype)

    # Views

    @property
    @replayed
    def T(self) -> Self:
        """A view with the axes reversed."""
        return self.transpose()

    @property
    @replayed
    def mT(self) -> Self:
        """A view with the last two axes swapped."""
        if self.ndim < 2:
            raise ValueError(f"a matrix transpose needs two axes, but the shape is {self.shape}")
        return self.swapaxes(-1, -2)

    @replayed
    def transpose(self, *axes: Any) -> Self:
        """A view with the axes in another order; by default reversed."""
        return self._viewed(Layout.transpose, as_axes(unpacked(axes) if axes else None, "axes"))

    @replayed
    def swapaxes(self, axis1: SupportsIndex, axis2: SupportsIndex) -> Self:
        """A view with two axes swapped."""
        (first,), (second,) = (normalize_axes(axis, self.ndim) for axis in (axis1, axis2))
        return self.transpose([{first: second, second: first}.get(n, n) for n in range(self.ndim)])

    @replayed
    def moveaxis(self, source: IntsLike, destination: IntsLike) -> Self:
        """A view with some axes moved to new places, the others keeping their order."""
        return self._viewed(Layout.moveaxis, as_axes(source), as_axes(destination))

    @replayed
    def flip(self, axis: IntsLike | None = None) -> Self:
        """A view with these axes, by default all, running backwards."""
        return self._viewed(Layout.flip, as_axes(axis))

    @replayed
    def squeeze(self, axis: IntsLike | None = None) -> Self:
        """A view without these unit axes; by default without all of them."""
        return self._viewed(Layout.squeeze, as_axes(axis))

    @replayed
    def expand_dims(self, axis: IntsLike) -> Self:
        """A view with new unit axes at these places of the result."""
        return self._viewed(Layout.expand_dims, as_axes(axis))

    @replayed
    def broadcast_to(self, shape: IntsLike) -> Self:
        """A read-only view, repeated to `shape` by NumPy's rule."""
        return self._viewed(Layout.broadcast_to, as_shape(shape), readonly=True)

    # Computing

    @property
    def real(self) -> Self:
        """The real part, as `nl.real` gives it."""
        if self.dtype.kind != "c":
            return self
        return self.__array_function__(np.real, (), (self,), {})  # type: ignore[no-any-return]

    @real.setter
    def real(self, values: Any) -> None:
        self.real[...] = values

    @property
    def imag(self) -> Self:
        """The imaginary part, as `nl.imag` gives it."""
        return self.__array_function__(np.imag, (), (self,), {})  # type: ignore[no-any-return]

    @imag.setter
    def imag(self, values: Any) -> None:
        self.imag[...] = values

    @replayed
    def conj(self) -> Self:
        """The complex conjugate. As in NumPy, an array of its real dtypes gives itself."""
        is_real = self.dtype.kind != "c" and not is_from_ml_dtypes(self.dtype)
        return self if is_real else self._operate(np.conjugate, self)

    conjugate = conj

    all = _numpy(np.all)
    any = _numpy(np.any)
    argmax = _numpy(np.argmax)
    argmin = _numpy(np.argmin)
    argpartition = _numpy(np.argpartition)
    argsort = _numpy(np.argsort)
    choose = _numpy(np.choose)
    clip = _numpy(np.clip, numbers=-1)
    cumprod = _numpy(np.cumprod)
    cumsum = _numpy(np.cumsum)
    diagonal = _numpy(np.diagonal)
    dot = _numpy(np.dot)
    max = _numpy(np.max)
    mean = _numpy(np.mean)
    min = _numpy(np.min)
    prod = _numpy(np.prod)
    repeat = _numpy(np.repeat)
    round = _numpy(np.round)
    searchsorted = _numpy(np.searchsorted)
    std = _numpy(np.std)
    sum = _numpy(np.sum)
    take = _numpy(np.take)
    trace = _numpy(np.trace)
    var = _numpy(np.var)


def unpacked(args: tuple[Any, ...]) -> Any:
    """ndarray's methods take one sequence or several integers."""
    return args[0] if len(args) == 1 else args
