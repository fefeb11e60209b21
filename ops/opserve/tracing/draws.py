"""What a traced function gets for its `opserve.Random` parameter: a generator whose draws are recorded."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from opserve.operators.shapes import broadcast
from opserve.tracing.functions.views import as_sizes
from opserve.tracing.python.numbers import weak
from opserve.tracing.stand_in import FUNCTIONS, apply, as_stand_in
from opserve.tracing.trace import current_trace, refuse


def _draw(kind: str, size: Any, *parameters: Any, dtype: Any = float) -> Any:
    shape = broadcast(*(as_stand_in(x).shape for x in parameters)) if size is None else as_sizes(size)
    return apply("np::random", kind=kind, shape=shape, dtype=np.dtype(dtype))


class Draws:
    def random(self, size: Any = None, dtype: Any = float) -> Any:
        return _draw("uniform", size, dtype=dtype)

    def standard_normal(self, size: Any = None, dtype: Any = float) -> Any:
        return _draw("normal", size, dtype=dtype)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        return low + (as_stand_in(high).astype(float) - low) * _draw("uniform", size, low, high)

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        return _draw("normal", size, loc, scale) * scale + loc

    def lognormal(self, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Any:
        return np.exp(self.normal(mean, sigma, size))

    def exponential(self, scale: Any = 1.0, size: Any = None) -> Any:
        return -np.log1p(-_draw("uniform", size, scale)) * scale

    def integers(
        self, low: Any, high: Any = None, size: Any = None, dtype: Any = int, endpoint: bool = False
    ) -> Any:
        """From a uniform float64, so a range past 2**53 has gaps."""
        low, high = (0, low) if high is None else (low, high)
        span = as_stand_in(high).astype(float) - low + endpoint
        return ((_draw("uniform", size, low, high) * span).astype(int) + low).astype(dtype)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        refuse(
            f"the generator's {name}", "derive it from random, uniform, normal, standard_normal or integers"
        )


def _scaled(draw: Callable[..., Any], loc: Any, scale: Any, size: Any) -> Any:
    """In a trace on values: a real generator's own numbers, as a function of the parameters."""
    loc, scale = as_stand_in(loc).astype(float), as_stand_in(scale).astype(float)
    shape = np.broadcast_shapes(loc.shape, scale.shape)
    wanted = shape if size is None else tuple(map(int, as_sizes(size)))
    if scale.known is None and not current_trace().on_values:
        refuse("a generator's draw with a traced scale", "draw from a parameter `*, rng: opserve.Random`")
    if np.any(scale < 0) or np.broadcast_shapes(shape, wanted) != wanted:
        raise ValueError("these parameters are wrong")  # nothing is drawn yet, and the generator will say why
    result = loc + scale * draw(size=wanted)
    return weak(result) if size is None and not shape else result


_REPARAMETERIZED: dict[str, Callable[..., Any]] = {
    **{
        name: lambda rng, loc=0.0, scale=1.0, size=None, name=name: _scaled(
            getattr(rng, name), loc, scale, size
        )
        for name in ("normal", "laplace", "logistic", "gumbel")
    },
    "uniform": lambda rng, low=0.0, high=1.0, size=None: _scaled(
        rng.uniform, low, as_stand_in(high).astype(float) - low, size
    ),
    "lognormal": lambda rng, mean=0.0, sigma=1.0, size=None: np.exp(_scaled(rng.normal, mean, sigma, size)),
    "exponential": lambda rng, scale=1.0, size=None: _scaled(rng.exponential, 0.0, scale, size),
}
for _kind in np.random.Generator, np.random.RandomState:
    FUNCTIONS.update({(_kind, name): draw for name, draw in _REPARAMETERIZED.items()})
