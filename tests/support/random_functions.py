"""Small random JAX functions, with random placements for their arguments and inside them.

A function is a list of steps, each an op's name and a seed for its other choices. An op asks for
arguments as it needs them, so every list is valid, and Hypothesis shrinks by dropping steps.
"""

import math
import random
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

import autopar as ap
from support.placed import placed, random_placements
from support.random_ops import OPS, SHAPE_KEEPING

LENGTHS = (1, 2, 3, 4, 4, 5, 6, 7, 8, 8, 12)
_MOST_ELEMENTS = 3000


class Draw(random.Random):
    """The choices of one step. It makes the same ones each time that it is traced."""

    def __init__(self, seed, function, arguments, earlier=()):
        super().__init__(seed)
        self.function, self.arguments, self.earlier = function, arguments, earlier

    def length(self):
        return self.choice(LENGTHS)

    def axis(self, x):
        return self.randrange(x.ndim)

    def floats(self, *shape):
        """An earlier value of this shape, or a new argument."""
        alike = [x for x in self.earlier if x.shape == shape]
        if alike and self.random() < 0.5:
            return self.choice(alike)
        return self.argument(lambda rng: rng.normal(size=shape).astype(np.float32))

    def indices(self, *shape, below):
        return self.argument(lambda rng: rng.integers(below, size=shape, dtype=np.int32))

    def argument(self, make):
        seed = self.getrandbits(48)
        value = np.asarray(make(np.random.default_rng(seed)))
        # Two steps may have one seed, and ask for different arguments.
        while not np.array_equal(self.function.values.setdefault(seed, value), value):
            seed += 1
        x = jnp.asarray(self.arguments.get(seed, self.function.values[seed]))
        # Only a pin inside the function can make a split that does not divide.
        return self.pinned(x) if self.random() < 0.3 else x

    def pinned(self, x):
        placements = random_placements(self, self.function.mesh, x)
        return ap.reshard(x, self.function.mesh, placements) if self.function.pins else x

    def block(self):
        """A function of a few ops that keeps its argument's shape, for a body."""
        steps = [(name, self.getrandbits(48)) for name in self.choices(SHAPE_KEEPING, k=2)]
        return lambda x: self.function.chain(steps, x, self.arguments, self.earlier)[-1]


@dataclass
class RandomFunction:
    mesh: ap.ProcessMesh
    seed: int
    steps: list

    def __post_init__(self):
        self.values, self.pins = {}, False
        jax.eval_shape(lambda: self.results({}))

    def chain(self, steps, x, arguments, earlier=()):
        values = [x]
        for name, seed in steps:
            y = OPS[name](Draw(seed, self, arguments, [*earlier, *values]), values[-1])
            if y.ndim <= 4 and 0 < y.size <= _MOST_ELEMENTS:
                values.append(jnp.atleast_1d(y))
        return values

    def results(self, arguments):
        draw = Draw(self.seed, self, arguments)
        start = draw.floats(*(draw.length() for _ in range(draw.choice([1, 2, 2, 3, 3]))))
        values = self.chain(self.steps, start, arguments)
        return [values[-1], draw.choice(values)]

    def loss(self, floats, integers):
        results = self.results(floats | integers)
        weights = [np.cos(np.arange(x.size, dtype=np.float32)).reshape(x.shape) for x in results]
        return sum((x * w).sum() / math.sqrt(x.size) for x, w in zip(results, weights)), results

    def arguments(self, place=lambda seed, x: x):
        return [
            {seed: place(seed, x) for seed, x in self.values.items() if x.dtype.kind == kind}
            for kind in "fi"
        ]

    def expected(self):
        """The loss, the results and the gradients on one device, with no autopar in them."""
        self.pins = False
        return jax.jit(jax.value_and_grad(self.loss, has_aux=True))(*self.arguments())

    def placed_arguments(self, partial=True):
        def place(seed, x):
            rng = random.Random(seed)
            placements = random_placements(rng, self.mesh, x, divide=True, partial=partial)
            return placed(x, self.mesh, placements) if rng.random() < 0.85 else x

        self.pins = True
        return self.arguments(place)
