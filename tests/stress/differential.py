"""Random problems over every operation, against float64. Problem i has the seed i."""

import warnings
from collections import defaultdict

import numpy as np

import te_runtime as ter
from tests.ops.grouped.reference import BLOCKS, grouped_product, shapes, values_of
from tests.support import Embedded, activated, exact

WIDE = ("bf16", "f16", "f32")
MODES = tuple(BLOCKS)
TOLERANCE = 1e-2  # of a product's norm: rounding to bf16, TF32, and FP8 tensor cores' sums


class Draw:
    def __init__(self, seed, device):
        self.rng, self.device = np.random.default_rng(seed), device

    def one_of(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def extent(self):
        """One, tiny, odd, or near a multiple of a tile."""
        near_a_tile = self.one_of(64, 128, 256) + self.rng.integers(-1, 2)
        return int(self.one_of(1, self.rng.integers(1, 9), self.rng.integers(9, 300), near_a_tile))

    def array(self, shape, dtype, strided=True):
        host = ter.to_numpy(ter.asarray(self.rng.standard_normal(shape), dtype, "cpu"))
        if not strided or self.rng.random() < 0.6:
            return ter.asarray(host, device=self.device)
        order, (padding, offset) = (
            self.rng.permutation(len(shape)).tolist(),
            self.rng.integers(0, 9, 2),
        )
        return Embedded(
            host, self.device, order=order, padding=int(padding), offset=int(offset)
        ).array

    def factor(self):
        """Libraries take shortcuts at exactly 0 and 1. Gives the number, and how it is passed."""
        value = self.one_of(0.0, 1.0, 1.0, -0.5)
        return value, self.one_of(value, ter.asarray([value], "f32", self.device))

    def unset(self, shape, dtype):
        return ter.asarray(np.full(shape, np.nan), dtype, self.device)

    def sizes(self, extent):
        groups = self.rng.integers(1, 7)
        return self.rng.multinomial(extent, self.rng.dirichlet(np.full(groups + 1, 0.5)))[
            :-1
        ].tolist()


def relative(result, expected, size=None):
    """`size` is what the norm would be if no terms cancelled."""
    size = np.linalg.norm(expected) if size is None else max(size, np.linalg.norm(expected))
    return float(np.linalg.norm(exact(result) - expected) / (size or 1))


def typical(expected, depth):
    return np.sqrt(np.count_nonzero(expected) * depth)


class Epilogue:
    """Any terms and activation, for a result that starts as NaN."""

    def __init__(self, draw, product, dtype):
        shape, (alpha, given_alpha), (beta, given_beta) = (
            product.shape,
            draw.factor(),
            draw.factor(),
        )
        name = draw.one_of(None, None, "relu", "gelu", "drelu", "dgelu")
        c, aux = draw.array(shape, dtype), draw.array(shape, dtype)
        bias = draw.one_of(None, draw.array(shape[-1:], dtype))
        self.options = {"bias": bias, "alpha": given_alpha, "beta": given_beta, "c": c}
        self.options |= {"activation": name, "out": draw.unset(shape, dtype)}
        if name in ("drelu", "dgelu"):
            self.options["aux"] = aux
        elif name:
            self.options["return_aux"] = draw.one_of(True, False)
        self.before = alpha * product + beta * exact(c) + (0 if bias is None else exact(bias))
        self.after, self._alpha = activated(name, self.before, exact(aux)), alpha

    def share(self, results, depth):
        results = results if isinstance(results, tuple) else (results,)
        size = typical(self.before, 1 + depth * self._alpha**2) / 2
        pairs = zip(results, (self.after, self.before), strict=False)
        return np.max([relative(got, expected, size) for got, expected in pairs]) / TOLERANCE


def dense(draw):
    m, n, k = draw.extent(), draw.extent(), draw.extent()
    wide, batch = draw.one_of(*WIDE), draw.one_of((), (), (3,))
    dtypes = draw.one_of((wide, wide), (wide, wide), (wide, "e4m3"), ("e4m3",) * 2, ("e5m2",) * 2)
    x, w = draw.array((*batch, m, k), dtypes[0]), draw.array((*batch, k, n), dtypes[1])
    epilogue, axes = Epilogue(draw, exact(x) @ exact(w), wide), tuple(range(len(batch)))
    dims = {"contracting_dims": (-1, -2), "batch_dims": (axes, axes)}
    return epilogue.share(ter.gemm(x, w, **dims, **epilogue.options), k)


def scaled(draw):
    m, n, k = draw.extent(), draw.extent(), draw.extent()
    recipe = ter.QuantizerSet.create(draw.one_of(*MODES[1:]))
    x = ter.quantize(draw.array((m, k), "f32"), recipe.x, usage="lhs")
    w = ter.quantize(draw.array((k, n), "f32"), recipe.kernel, usage="rhs")
    epilogue = Epilogue(draw, exact(x.dequantize()) @ exact(w.dequantize()), draw.one_of(*WIDE))
    return epilogue.share(ter.gemm(x, w, **epilogue.options), 4 * k)


def quantize(draw):
    """Half a step of the format bounds each error: relative, or at the bottom of its range."""
    mode, x = draw.one_of(*MODES), draw.array((draw.extent(), draw.extent()), draw.one_of(*WIDE))
    t = ter.quantize(x, ter.Quantizer("e2m1" if "fp4" in mode else "e4m3", mode))
    values, largest = exact(x), np.abs(exact(x)).max()
    assert exact(t.amax).item() == largest
    bound = 0.2 * largest if "fp4" in mode else 0.07 * np.abs(values) + 1e-3
    copies = filter(None, (t.rowwise, t.colwise))
    return max(float((np.abs(exact(copy.dequantize()) - values) / bound).max()) for copy in copies)


def normalize(draw):
    shape, kind = (draw.extent(), draw.extent() + 1), draw.one_of("layernorm", "rmsnorm")
    x, gamma = draw.array(shape, draw.one_of(*WIDE)), draw.array(shape[1:], "f32")
    values = exact(x) - exact(x).mean(1, keepdims=True) * (kind == "layernorm")
    expected = values / np.sqrt((values**2).mean(1, keepdims=True) + 1e-6) * exact(gamma)
    return relative(ter.normalize(x, gamma, norm_type=kind)[0], expected) / TOLERANCE


def grouped(draw):
    ragged, dtype, extent, k = draw.one_of(*"mkn"), draw.one_of(*WIDE), draw.extent(), draw.extent()
    sizes, grain = draw.sizes(extent), draw.one_of(1, 8)
    k, other = -(-k // grain) * grain, -(-draw.extent() // grain) * grain
    lhs, rhs, c, bias = (draw.array(s, dtype) for s in shapes(ragged, extent, k, other, len(sizes)))
    (alpha, given_alpha), (beta, given_beta) = draw.factor(), draw.factor()
    terms = {"bias": draw.one_of(None, bias), "ragged": ragged, "c": c}
    expected = grouped_product(lhs, rhs, sizes, alpha=alpha, beta=beta, **terms)
    out = draw.unset(c.shape, dtype)
    ter.grouped_gemm(lhs, rhs, sizes, alpha=given_alpha, beta=given_beta, out=out, **terms)
    return relative(out, expected, typical(expected, 1)) / TOLERANCE


def grouped_scaled(draw):
    ragged, mode, extent = draw.one_of(*"mk"), draw.one_of(*MODES), draw.extent()
    sizes = draw.sizes(extent)
    q = ter.Quantizer("e2m1" if "fp4" in mode else "e4m3", mode, n_groups=len(sizes))
    pair = shapes(ragged, extent, draw.extent(), draw.extent(), len(sizes))[:2]
    lhs, rhs = (ter.quantize(draw.array(shape, "bf16"), q, group_sizes=sizes) for shape in pair)
    values = (
        values_of(lhs, ragged == "k", sizes),
        values_of(rhs, True, sizes if ragged == "k" else None),
    )
    expected = grouped_product(*values, sizes, ragged=ragged)
    options = {
        "out": draw.unset(expected.shape, "bf16"),
        "fast_accum": draw.one_of(None, True, False),
    }
    out = ter.grouped_gemm(lhs, rhs, sizes, ragged=ragged, **options)
    # NVFP4's terms are rounded to bf16, and those errors stay where the terms cancel.
    depth = lhs.shape[1] if ragged == "m" else extent / (len(sizes) + 1)
    size = typical(expected, 1 + depth / 4 if "fp4" in mode else 1)
    return relative(out, expected, size) / TOLERANCE


def collective(draw, comm):
    """Every rank draws the whole problem, and checks its own part."""
    m, n, k = (draw.extent() * comm.size for _ in range(3))
    dtype, implementation = draw.one_of("bf16", "f16"), draw.one_of("ring", "pipeline", "serial")
    x, w = (ter.to_numpy(draw.array(shape, dtype, strided=False)) for shape in ((m, k), (k, n)))
    expected = exact(x) @ exact(w)

    def own(array, axis):
        part = np.ascontiguousarray(np.split(array, comm.size, axis)[comm.rank])
        return part if array is expected else ter.asarray(part, device=draw.device)

    if draw.one_of(True, False):
        call, operands, product = ter.all_gather_gemm, (own(x, 0), own(w, 1)), own(expected, 1)
    else:
        call, operands, product = ter.gemm_reduce_scatter, (own(x, 1), own(w, 0)), own(expected, 0)
    epilogue = Epilogue(draw, product, dtype)
    return epilogue.share(
        call(*operands, comm, implementation=implementation, **epilogue.options), 4 * k
    )


OPERATIONS = (dense, dense, scaled, quantize, normalize, grouped, grouped_scaled, collective)


def shares(seeds, device, *arguments):
    """Each problem's error, as a share of what it may have."""
    found = []
    for seed in seeds:
        operation = OPERATIONS[seed % len(OPERATIONS)]
        try:
            found.append(operation(Draw(seed, device), *arguments))
        except Exception as error:
            error.add_note(f"in {operation.__name__}, problem {seed}")
            raise
    return found


def on_rank(comm, seeds):
    return np.array(shares(seeds, comm.device, comm))


def run(device, count):
    together = [seed for seed in range(count) if OPERATIONS[seed % len(OPERATIONS)] is collective]
    alone = sorted(set(range(count)) - set(together))
    results = dict(zip(alone, shares(alone, device), strict=True))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the ranks share a GPU
        by_rank = ter.launch(on_rank, 2, args=(together,), device=device)
    results |= zip(together, np.max(by_rank, 0), strict=True)
    worst, wrong = defaultdict(float), []
    for seed, share in results.items():
        name = OPERATIONS[seed % len(OPERATIONS)].__name__
        if not share <= 1:
            wrong.append(f"{name}, problem {seed}: {share:.3g} times the allowed error")
        worst[name] = max(worst[name], share)
    assert not wrong, "\n".join(wrong)
    each = ", ".join(f"{name} {share:.2f}" for name, share in worst.items())
    return f"{count} problems right; the worst share of the allowed error: {each}"
