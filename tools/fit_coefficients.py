"""Derive the constants of nbgrad's elementary functions, and write vecmath/coefficients.py.

Run ``python tools/fit_coefficients.py``. It prints each polynomial's worst weighted error in units
of 2**-precision, which is between a half and one ulp of the function that the polynomial serves.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from mpmath import mp, mpf

mp.dps = 100  # the normal equations square the condition number of the monomials

OUTPUT = Path(__file__).parents[1] / "nbgrad" / "kernels" / "vecmath" / "coefficients.py"
PRECISIONS = {"float32": 24, "float64": 53}
NODES = 240
REWEIGHTINGS = 40
DIGAMMA_ROOT = mp.findroot(mp.digamma, 1.5)


class Fit(NamedTuple):
    """A polynomial P with ``terms`` coefficients that minimises max |weight · (P - target)|."""

    terms: int
    low: Any
    high: Any
    target: Callable[[Any], Any]
    weight: Callable[[Any], Any]


def rounded(value: Any, precision: int, direction: str = "n") -> Any:
    return mp.fadd(value, 0, prec=precision, rounding=direction)


def split(value: Any, precisions: list[int], direction: str = "n") -> list[Any]:
    """Numbers of the given precisions whose sum is as near to ``value`` as can be."""
    parts: list[Any] = []
    for precision in precisions:
        parts.append(rounded(value - mp.fsum(parts), precision, direction))
    return parts


def solve(fit: Fit, precision: int) -> tuple[list[Any], Any]:
    """The coefficients, lowest first, and their error.

    Lawson's iteration reweights a least-squares fit until it is nearly minimax. The coefficients
    are then rounded one at a time, so that the later ones make up for the earlier ones' rounding.
    """
    middle, radius = mpf(fit.high + fit.low) / 2, mpf(fit.high - fit.low) / 2
    nodes = [middle + radius * mp.cospi(mpf(2 * i + 1) / (2 * NODES)) for i in range(NODES)]
    targets, weights = [fit.target(x) for x in nodes], [abs(fit.weight(x)) for x in nodes]
    powers = [[x**n for x in nodes] for n in range(2 * fit.terms - 1)]

    def least_squares(emphasis: list[Any], fixed: list[Any]) -> list[Any]:
        masses = [e * w * w for e, w in zip(emphasis, weights)]
        moments = [mp.fdot(masses, power) for power in powers]
        loads = [mass * target for mass, target in zip(masses, targets)]
        free = range(len(fixed), fit.terms)
        matrix = [[moments[i + j] for j in free] for i in free]
        right = [mp.fdot(loads, powers[i]) - mp.fdot(fixed, moments[i:]) for i in free]
        return [*fixed, *mp.lu_solve(matrix, right)]

    def errors(coefficients: list[Any]) -> list[Any]:
        values = (mp.polyval(coefficients[::-1], x) for x in nodes)
        return [w * abs(value - target) for w, value, target in zip(weights, values, targets)]

    emphasis = [mpf(1)] * NODES
    for _ in range(REWEIGHTINGS):
        emphasis = [e * error for e, error in zip(emphasis, errors(least_squares(emphasis, [])))]
    fixed: list[Any] = []
    for index in range(fit.terms):
        fixed.append(rounded(least_squares(emphasis, fixed)[index], precision))
    return fixed, max(errors(fixed))


def odd_series(function: Callable[[Any], Any], terms: int, limit: Any) -> Fit:
    """P such that function(x) = x + x³ P(x²) up to ``limit``, with the least relative error."""
    return Fit(
        terms,
        0,
        limit**2,
        lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z * mp.sqrt(z) / function(mp.sqrt(z)),
    )


def polynomials(single: bool) -> Iterator[tuple[str, str, Fit]]:
    def pick(for_float32: Any, for_float64: Any) -> Any:
        return for_float32 if single else for_float64

    def in_ulps(r: Any) -> Any:
        return r if r < 0 else r / 2  # the spacing of floats doubles where e^r passes 1

    def twice_atanh(s: Any) -> Any:
        return 2 * mp.atanh(s / 2)

    half = mpf(1) / 2
    reach = mp.ln2 * 0.5001  # rounding can leave a reduced argument just outside its interval
    root = mp.sqrt(2)
    ratio = (root - 1) / (root + 1)
    yield (
        "EXP",
        "e^r = 1 + r P(r) for |r| <= log(2) / 2",
        Fit(pick(5, 11), -reach, reach, lambda r: mp.expm1(r) / r, in_ulps),
    )
    yield (
        "EXP2",
        "2^r = 1 + r P(r) for |r| <= 1/2",
        Fit(pick(5, 11), -half, half, lambda r: mp.powm1(2, r) / r, in_ulps),
    )
    yield (
        "EXPM1",
        "e^r = 1 + r + r² P(r) for |r| <= log(2) / 2",
        Fit(pick(5, 10), -reach, reach, lambda r: (mp.expm1(r) - r) / r**2, lambda r: r),
    )
    if single:
        yield (
            "LOG",
            "log(1 + f) = f + f² P(f) for 1 + f between √½ and √2",
            Fit(
                8,
                1 / root - 1,
                root - 1,
                lambda f: (mp.log1p(f) - f) / f**2,
                lambda f: f**2 / mp.log1p(f),
            ),
        )
    else:
        comment = "atanh(s) = s + s³ P(s²) for |s| <= (√2 - 1) / (√2 + 1)"
        yield "ATANH", comment, odd_series(mp.atanh, 7, ratio)
    series = odd_series(twice_atanh, pick(3, 7), 2 * ratio)
    yield (
        "PRECISE_LOG",
        "2 atanh(s / 2) = s + s³ / 12 + s⁵ P(s²) for |s| <= 2 (√2 - 1) / (√2 + 1)",
        series._replace(
            target=lambda z: (series.target(z) - mpf(1) / 12) / z,
            weight=lambda z: series.weight(z) * z * pick(104, 745),  # the largest y log(x) in pow
        ),
    )
    for name, terms, limit, description in [
        ("sin", pick(4, 8), mp.pi / 2 + pick(0.014, 0.001), "π/2"),
        ("tan", pick(6, 14), mp.pi / 4 + pick(0.006, 0.001), "π/4"),
        ("asin", pick(5, 12), half, "1/2"),
        ("atan", pick(8, 20), mpf(1), "1"),
        ("tanh", pick(4, 10), mpf("0.55"), "0.55"),
    ]:
        comment = f"{name}(x) = x + x³ P(x²) for |x| <= {description}"
        yield name.upper(), comment, odd_series(getattr(mp, name), terms, limit)
    yield (
        "ERF",
        "erf(x) = x + x P(x²) for |x| <= 1",
        Fit(
            pick(6, 12),
            0,
            1,
            lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1,
            lambda z: mp.sqrt(z) / mp.erf(mp.sqrt(z)),
        ),
    )
    yield (
        "ERFC_ROOT",
        "erfc(1 + t) = P(t)⁴ for t from 0 to 3 in float32, and to 5 in float64",
        Fit(
            pick(8, 21),
            0,
            pick(3, 5),
            lambda t: mp.erfc(1 + t) ** 0.25,
            # The derivative of P⁴, kept from vanishing where erfc is below an ulp.
            lambda t: 4 * (mp.erfc(1 + t) + pick(2**-22, 2**-51)) ** 0.75,
        ),
    )


def inverse_ratio(w: Any) -> Any:
    """erfinv(y) / y, where 1 - y² = e^-w."""
    y = mp.sqrt(-mp.expm1(-w))
    if w < 5:
        return mp.erfinv(y) / y
    return mp.findroot(lambda x: mp.log(mp.erfc(x) * (1 + y)) + w, mp.sqrt(w)) / y


def relative(terms: int, low: Any, high: Any, target: Callable[[Any], Any]) -> Fit:
    return Fit(terms, low, high, target, lambda x: 1 / target(x))


def special_polynomials(single: bool) -> Iterator[tuple[str, str, Fit]]:
    def erfcx_excess(t: Any) -> Any:
        x = 4 * (0.5 + t) / (0.5 - t)
        return ((1 + 2 * x) * mp.exp(x * x) * mp.erfc(x) - 1) / (0.5 + t)

    def over_its_zeros(function: Any, *zeros: Any) -> Callable[[Any], Any]:
        return lambda u: function(2 * mp.exp(u)) / mp.fprod(2 * mp.exp(u) - at for at in zeros)

    yield (
        "ERFCX",
        "(1 + 2x) exp(x²) erfc(x) = 1 + w P(w - 1/2) for w = x / (x + 4) and x >= 0",
        Fit(11 if single else 23, -0.5, 0.5, erfcx_excess, lambda t: 0.5 + t),
    )
    yield (
        "ERFINV",
        "erfinv(y) = y P(w - 5/2) for w = -log(1 - y²) up to 5",
        relative(10 if single else 22, -2.5, 2.5, lambda t: inverse_ratio(t + 2.5)),
    )
    for name, terms, first, last, centre in [
        ("ERFINV_TAIL", 10 if single else 28, 5, 37, 0.3125),
        ("ERFINV_FAR_TAIL", 5 if single else 23, 37, 104 if single else 745, 0.125),
    ]:
        fit = relative(
            terms,
            mpf(last) ** -0.5 - centre,
            mpf(first) ** -0.5 - centre,
            lambda t, centre=centre: inverse_ratio((t + centre) ** -2) * (t + centre),
        )
        yield name, f"erfinv(y) = y √w P(1 / √w - {centre}) for w from {first} on", fit
    reach = mp.log(4)
    yield (
        "LGAMMA",
        "lgamma(x) = (x - 1) (x - 2) P(log(x / 2)) for x from 1/2 to 8",
        relative(10 if single else 22, -reach, reach, over_its_zeros(mp.loggamma, 1, 2)),
    )
    yield (
        "DIGAMMA",
        "digamma(x) = (x - its root) P(log(x / 2)) for x from 1/2 to 8",
        relative(10 if single else 23, -reach, reach, over_its_zeros(mp.digamma, DIGAMMA_ROOT)),
    )


def constants(precision: int) -> Iterator[tuple[str, str, list[Any]]]:
    pair = [precision, precision]
    yield "LN2", "log(2), as a sum", split(mp.ln2, pair)
    yield (
        "SHORT_LN2",
        "log(2), as a sum whose first part times any exponent is exact",
        split(mp.ln2, [precision - 11, precision]),
    )
    yield "LOG2_E", "1 / log(2), as a sum", split(1 / mp.ln2, pair)
    yield "LOG10_E", "1 / log(10), as a sum", split(1 / mp.ln10, pair)
    yield "LOG10_2", "log(2) / log(10), as a sum", split(mp.ln2 / mp.ln10, pair)
    yield "TWELFTH", "1 / 12, as a sum", split(mpf(1) / 12, pair)
    yield "DIGAMMA_ROOT", "the positive zero of digamma, as a sum", split(DIGAMMA_ROOT, pair)
    yield "HALF_PI", "π/2, as a sum", split(mp.pi / 2, [precision] * 3)
    yield "POSITIVE_PI", "π, as a sum of positive parts", split(mp.pi, [precision] * 3, "d")


def main() -> None:
    tables: dict[tuple[str, str], dict[str, list[Any]]] = {}
    for dtype, precision in PRECISIONS.items():
        for name, comment, parts in constants(precision):
            tables.setdefault((name, comment), {})[dtype] = parts
        single = dtype == "float32"
        for name, comment, fit in [*polynomials(single), *special_polynomials(single)]:
            coefficients, error = solve(fit, precision)
            tables.setdefault((name, comment), {})[dtype] = coefficients
            print(f"{name:12} {dtype} {fit.terms:2} terms, error {float(error) * 2**precision:.3f}")
    lines = [
        '"""Written by tools/fit_coefficients.py: do not edit. Polynomials start at degree 0."""',
        "",
        "from nbgrad.core.dtypes import float32, float64",
    ]
    for (name, comment), table in tables.items():
        lines += ["", f"# {comment}", f"{name} = {{"]
        for dtype, values in table.items():
            lines += [f"    {dtype}: (", *(f"        {float(v)!r}," for v in values), "    ),"]
        lines.append("}")
    OUTPUT.write_text("\n".join([*lines, ""]), encoding="utf-8")


if __name__ == "__main__":
    main()
