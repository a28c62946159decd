import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import primitives

from support.rule_truth import Example, floats, ints

UNARY = """
    abs acos acospi asin asinh asinpi atan atanh atanpi bessel_i0e bessel_i1e cbrt ceil cos cosh
    cospi digamma erf erf_inv erfc exp exp2 exp2m1 expm1 floor is_finite lgamma log log1p log2
    log2p1 logistic neg one_minus_square round rsqrt sign sin sinh sinpi sqrt square tan tanh tanpi
"""
BINARY = """
    atan2 atan2pi complex eq ge gt igamma igamma_grad_a igammac le lt ne nextafter pow rem
"""
ON_INTEGERS = "mulhi shift_left shift_right_arithmetic shift_right_logical"


def call(name):
    return lambda *args: getattr(lax, name)(*args)


def fractions(count):
    return [floats(5, low=0.1, high=0.4) for _ in range(count)]


def gamma_total(shapes):
    return jax.random.gamma(jax.random.key(0), shapes).sum()


def convert(dtype):
    return lambda x: lax.convert_element_type(x, dtype)


def widening(dtype):
    return lambda x, y: lax.mul(x, y, out_dtype=dtype)


z = floats(5) + 1j * floats(5)
small = ints(5, low=90, high=120, dtype=np.int8)

EXAMPLES = [
    *[Example(name, call(name), *fractions(1)) for name in UNARY.split()],
    *[Example(name, call(name), *fractions(2)) for name in BINARY.split()],
    *[Example(name, call(name), ints(5), ints(5)) for name in ON_INTEGERS.split()],
    *[Example(name, call(f"bitwise_{name}"), ints(5), ints(5)) for name in ("and", "or", "xor")],
    *[Example(name, call(name), ints(5)) for name in ("clz", "population_count")],
    *[Example(name, call(name), z) for name in ("real", "imag", "conj")],
    *[Example(name, call(name), *fractions(3)) for name in ("fma", "fmuladd")],
    *[
        Example(name, getattr(lax, f"{name}_p").bind, *fractions(2))
        for name in ("eq_to", "le_to", "lt_to")
    ],
    *[
        Example(name, call(name), floats(5, 1, 3), floats(1, 4, 3), note="broadcast")
        for name in ("add", "sub", "mul", "max", "min")
    ],
    Example("not", lax.bitwise_not, ints(5)),
    Example("acosh", lax.acosh, floats(5, low=2, high=3)),
    Example("zeta", lax.zeta, floats(5, low=2, high=3), *fractions(1)),
    Example("polygamma", lax.polygamma, np.ones(5, np.float32), *fractions(1)),
    Example("random_gamma_grad", jax.grad(gamma_total), floats(5, low=1, high=2)),
    Example("regularized_incomplete_beta", lax.betainc, *fractions(3)),
    Example("polynomial", lambda x, c: lax.polynomial(x, [1.0, c, 2.0]), *fractions(2)),
    Example("integer_pow", lambda x: x**3, floats(5)),
    Example("clamp", lambda x, top: lax.clamp(0.0, x, top), floats(5), floats(5, low=0)),
    Example("add", lambda x: x + 2, floats(5), note="scalar"),
    Example("add", lax.add, ints(5), ints(5), note="int"),
    Example("add_any", primitives.add_jaxvals_p.bind, floats(5), floats(5)),
    Example("mul", widening(np.int32), small, small, note="widens-ints"),
    Example("div", lax.div, floats(5, 3), floats(1, 3, low=1, high=2)),
    Example("div", lax.div, ints(5, high=50), ints(5, low=2), note="int"),
    Example("select_n", lax.select_n, ints(5, high=3), floats(5), floats(5), floats(5)),
    Example("select_n", lax.select, np.True_, floats(5), floats(5), note="scalar"),
    Example("convert_element_type", convert(jnp.bfloat16), floats(5), note="narrows"),
    Example("convert_element_type", convert(np.int32), floats(5, high=9), note="rounds"),
    Example("convert_element_type", convert(np.int32), small, note="widens-ints"),
    Example("convert_element_type", convert(np.float32), ints(5, dtype=np.float16), note="widens"),
    Example("convert_element_type", convert(np.complex64), floats(5), note="complex"),
    Example("copy", jnp.copy, floats(5)),
    Example("name", lambda x: checkpoint_name(x, "saved"), floats(5)),
    Example("stop_gradient", jax.lax.stop_gradient, floats(5)),
    Example("reduce_precision", lambda x: lax.reduce_precision(x, 8, 23), floats(5), note="exact"),
    Example("reduce_precision", lambda x: lax.reduce_precision(x, 5, 3), floats(5), note="rounds"),
    Example("bitcast_convert_type", lambda x: lax.bitcast_convert_type(x, np.uint8), floats(5)),
    Example(
        "bitcast_convert_type",
        lambda x: lax.bitcast_convert_type(x, np.int32),
        ints(5, 4, dtype=np.uint8),
        note="joins",
    ),
]
