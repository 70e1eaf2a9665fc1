"""Derives the constants of the math functions. Needs mpmath.

python kernels/scripts/coefficients.py > kernels/src/math/table.rs && cargo fmt
"""

from collections.abc import Callable

import mpmath as mp

Function = Callable[[mp.mpf], mp.mpf]

mp.mp.prec = 400


def rounded(value: mp.mpf, bits: int) -> mp.mpf:
    with mp.workprec(bits):
        return +value


def split(value: mp.mpf, bits: int, parts: int) -> list[mp.mpf]:
    """Floats that add up to the value, the greatest first."""
    head = rounded(value, bits)
    return [head] + (split(value - head, bits, parts - 1) if parts > 1 else [])


def fit(function: Function, weight: Function, low: float, high: float, terms: int, bits: int) -> list[mp.mpf]:
    """Weighted least squares at Chebyshev nodes. Each coefficient is rounded before the later ones are fitted."""
    count = 4 * terms
    nodes = [low + (high - low) * (1 + mp.cospi(mp.mpf(2 * i + 1) / (2 * count))) / 2 for i in range(count)]
    columns = [[weight(x) * x**power for x in nodes] for power in range(terms)]
    target = [weight(x) * function(x) for x in nodes]
    gram = mp.matrix([[mp.fdot(a, b) for b in columns] for a in columns])
    found = []
    for power in range(terms):
        moments = mp.matrix([mp.fdot(column, target) for column in columns[power:]])
        found.append(rounded(mp.lu_solve(gram[power:, power:], moments)[0], bits))
        target = [y - found[-1] * x for y, x in zip(target, columns[power], strict=True)]
    return found


def in_square(function: Function, weight: Function, high: float, terms: int, bits: int) -> list[mp.mpf]:
    return fit(lambda z: function(mp.sqrt(z)), lambda z: weight(mp.sqrt(z)), 0, mp.mpf(high) ** 2, terms, bits)


def table(bits: int) -> dict[str, mp.mpf | list[mp.mpf]]:
    def pick(single: int, double: int) -> int:
        return single if bits == 24 else double

    erf_limit = pick(4, 6)
    return {
        "log2_e": rounded(1 / mp.ln2, bits),
        "ln_2": split(+mp.ln2, bits, 2),
        "sqrt_half": rounded(mp.sqrt(0.5), bits),
        "two_thirds": split(mp.mpf(2) / 3, bits, 2),
        "two_over_pi": rounded(2 / mp.pi, bits),
        "half_pi": split(mp.pi / 2, bits, 3),
        "exp_range": [pick(-104, -746), pick(89, 710)],
        "saturated_tanh": pick(10, 20),
        "saturated_erf": erf_limit,
        "huge_angle": pick(2**16, 2**30),
        "exp": fit(lambda r: (mp.expm1(r) - r) / r**2, abs, -0.35, 0.35, pick(5, 11), bits),
        "log": in_square(lambda s: 2 * (mp.atanh(s) - s) / s**3, lambda s: s**2, 0.172, pick(3, 7), bits),
        "precise_log": in_square(
            lambda s: 2 * (mp.atanh(s) - s - s**3 / 3) / s**5, lambda s: s**4, 0.172, pick(3, 8), bits
        ),
        "tanh": in_square(lambda x: (mp.tanh(x) - x) / x**3, lambda x: x**2, 0.625, pick(5, 12), bits),
        "erf": in_square(lambda x: mp.erf(x) / x - 1, lambda x: 1, 1, pick(7, 13), bits),
        "log_erfc": fit(
            lambda t: mp.log(mp.erfc(1 + t)), lambda t: mp.erfc(1 + t), 0, erf_limit - 1, pick(7, 19), bits
        ),
        "sin": in_square(lambda x: (mp.sin(x) - x) / x**3, lambda x: x**2, 0.8, pick(3, 6), bits),
        "cos": in_square(lambda x: (mp.cos(x) - 1 + x**2 / 2) / x**4, lambda x: x**4, 0.8, pick(3, 6), bits),
        "atan": in_square(lambda x: (mp.atan(x) - x) / x**3, lambda x: x**2, 1, pick(9, 20), bits),
    }


def literal(value: mp.mpf, bits: int) -> str:
    """The shortest decimal that reads back as the same float."""
    texts = (repr(float(f"{float(value):.{digits}e}")) for digits in range(17))
    return next(text for text in texts if rounded(mp.mpf(text), bits) == value)


print("//! The constants of the math functions. `scripts/coefficients.py` writes this file.\n")
print("#![allow(clippy::approx_constant)]\n\nuse super::constants::Table;")
for name, bits in [("f32", 24), ("f64", 53)]:
    print(f"\npub const {name.upper()}: Table<{name}> = Table {{")
    polynomial = False
    for field, value in table(bits).items():
        polynomial |= field == "exp"
        if isinstance(value, list):
            print(f"    {field}: {'&' * polynomial}[{', '.join(literal(part, bits) for part in value)}],")
        else:
            print(f"    {field}: {literal(value, bits)},")
    print("};")

WORDS = 21
with mp.workprec(64 * WORDS + 64):
    fraction = int(mp.floor(mp.ldexp(2 / mp.pi, 64 * (WORDS - 2))))
words = ", ".join(f"0x{fraction >> 64 * at & 2**64 - 1:016x}" for at in reversed(range(WORDS)))
print("\n/// The bits of 2/π, most significant first. The binary point follows the second word.")
print(f"pub const TWO_OVER_PI: [u64; {WORDS}] = [{words}];")
