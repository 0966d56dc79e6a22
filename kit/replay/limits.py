"""How far a device's tensor may be from the float64 reference. docs/checks.md gives the reasons."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch

from kit.replay.branches import Followed
from kit.replay.state import Tensors
from kit.results import Finding, share_of_limit


@dataclass(frozen=True)
class Limits:
    dtype: torch.dtype  # that has as many digits
    noise: float  # times the CPU's own error at the working precision
    values: float  # of the norm of an output or buffer
    gradients: float  # of the norm of a gradient
    zero_gradient: float  # of the largest gradient's RMS
    # Ceilings: the CPU's own error counts above these only as far as rounding explains it.
    values_noise: float
    gradients_noise: float
    # How much more a real kernel may err than one that rounds only its result. It also rounds each
    # partial sum, and 200 such errors add up to ten. 16-bit kernels keep their sums in float32.
    sums: float = 1


LIMITS = {
    "float32": Limits(torch.float32, 10, 1e-4, 1e-4, 1e-6, 5e-5, gradients_noise=5e-5, sums=10),
    # Float32 whose products have factors of fewer bits. The CPU imitates those.
    "tf32": Limits(torch.float16, 4, 1e-3, 5e-3, 1.25e-4, 2.5e-3, gradients_noise=5e-3),
    "fp16": Limits(torch.float16, 4, 2.5e-3, 0.0125, 1.25e-4, 1.25e-3, gradients_noise=2.5e-3),
    "bf16-products": Limits(torch.bfloat16, 4, 8e-3, 0.04, 1e-3, 0.02, gradients_noise=0.04),
    "bf16": Limits(torch.bfloat16, 4, 0.02, 0.1, 1e-3, values_noise=0.01, gradients_noise=0.02),
}
BY_TYPE = {torch.float32: "float32", torch.float16: "fp16", torch.bfloat16: "bf16"}
# Logits are masked with a type's least value, or with -1e9. fp16 holds nothing below its own.
_MASKED, _MASKED_IN_FP16 = -1e8, torch.finfo(torch.float16).min
_FEW = 16  # values, whose errors may all be small by chance
_MOST_LUCK = 10  # times smaller than a device's, in 16 bits
# A slope's limit: this share of the least limit of a distance, and this of the CPU's own distance.
_SLOPE, _LEANING = 0.12, 0.75
_CHUNK = 2**20  # values that are widened to float64 at a time

WHOLE_GRADIENT = "the size of the whole gradient"

Distances = Mapping[str, float]


def coarsest(precision: str, weights: Iterable[torch.dtype]) -> str:
    """Return the coarsest precision in use.

    Weights that are kept in 16 bits compute in them, whatever autocast does.
    """
    return coarser(precision, *(BY_TYPE.get(dtype, "float32") for dtype in weights))


def coarser(*precisions: str) -> str:
    return max(precisions, key=list(LIMITS).index)


@dataclass
class TensorError:
    """One tensor's error and limit: L2 norms, relative to the size of what is compared."""

    where: str
    error: float
    limit: float
    noise: float = 0.0
    size: float = 1.0
    truly_zero: bool = False
    blind: bool = False  # rounding is as large as the tensor, so agreement shows nothing
    capped: bool = False  # the CPU is further off than rounding explains
    step: int = 0
    evidence: dict[str, float | None] = field(default_factory=dict)
    remark: str = ""  # on the evidence
    cause: str = ""  # in place of the distance, where the error is one operator's

    @property
    def share(self) -> float:
        """The error as a share of the limit: above 1 fails."""
        return share_of_limit(self.finding(""))

    def finding(self, detail: str) -> Finding:
        return Finding(self.where, self.error, self.limit, self.evidence, detail=detail)


def norm(tensor: torch.Tensor) -> float:
    return math.hypot(*(float(part.double().norm()) for part in _chunks(tensor)))


def distance(result: torch.Tensor | None, truth: torch.Tensor) -> float:
    """Return the L2 distance from the truth: infinite if missing, or of another shape."""
    if result is None or result.shape != truth.shape:
        return math.inf
    # Equal infinities, as in an attention mask, are no error.
    pairs = zip(_chunks(result), _chunks(truth), strict=True)
    return math.hypot(
        *(float((a.double() - b.double()).masked_fill_(a == b, 0).norm()) for a, b in pairs)
    )


def _along(result: torch.Tensor, truth: torch.Tensor) -> float:
    pairs = zip(_chunks(result), _chunks(truth), strict=True)
    return sum(float(a.double() @ b.double()) for a, b in pairs)


def _masked(truth: torch.Tensor) -> torch.Tensor:
    return truth.real.le(_MASKED)


def _unmasked_distance(result: torch.Tensor | None, truth: torch.Tensor) -> float:
    """Return the distance without the values that both mask, whose size would drown the rest."""
    if result is not None and result.shape == truth.shape and (masked := _masked(truth)).any():
        both = masked & result.cpu().real.le(_MASKED_IN_FP16)
        result, truth = result.cpu().masked_fill(both, 0), truth.masked_fill(both, 0)
    return distance(result, truth)


def _chunks(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    dense = tensor.detach().cpu().to_dense()
    return (torch.view_as_real(dense) if dense.is_complex() else dense).flatten().split(_CHUNK)


class Values:
    """True outputs or buffers, and the limits around them."""

    def __init__(self, truths: Tensors, limits: Limits) -> None:
        self.truths = truths
        self.limits = limits
        self.counts = {name: truth.numel() for name, truth in truths.items()}
        self.sizes = {name: self._size(truth) for name, truth in truths.items()}
        self._varying: dict[str, float] = {}

    def centre(self, name: str) -> None:
        """Measure a norm's input without its channels' means, which would hide an error."""
        truth = self.truths[name].nan_to_num(0, 0, 0)
        self._varying[name] = norm(truth - truth.mean([0, *range(2, truth.dim())], keepdim=True))

    def distances(self, results: Tensors) -> dict[str, float]:
        return {name: _unmasked_distance(results.get(name), t) for name, t in self.truths.items()}

    def errors(
        self,
        found: Distances,
        noise: Distances | None,
        rounding: Distances | None = None,
        level: float = 0,
    ) -> list[TensorError]:
        """Give each distance from the truth its limit.

        `noise` is the CPU's own error; without it, the results are float64 too. `rounding` is how
        far simulated rounding moves each tensor. It caps the noise, and `level` times it is the
        least noise that counts: the CPU may be exact by luck where a device is not.
        """
        errors = []
        for name, error in found.items():
            moved = math.inf if rounding is None else rounding.get(name, 0)
            own = None if noise is None else noise.get(name, 0)
            least = min(level * moved if math.isfinite(moved) else 0, self._with_luck(name, own))
            errors.append(self._error(name, error, own, least, self.limits.sums * moved))
        return errors

    def compare(
        self, results: Tensors, working: Tensors | None, rounded: Tensors | None = None
    ) -> list[TensorError]:
        noise, rounding = (None if t is None else self.distances(t) for t in (working, rounded))
        return self.errors(self.distances(results), noise, rounding)

    def _with_luck(self, name: str, noise: float | None) -> float:
        """Return the most that the CPU's error may stand for.

        In 16 bits the CPU rounds where a device does, so only a few values can be lucky. There the
        simulation also rounds what autocast keeps in float32, such as a time embedding's angles.
        """
        if self.limits.dtype is torch.float32:
            return math.inf
        if self.counts[name] >= _FEW:
            return 0
        return _MOST_LUCK * noise if noise and noise < self.sizes.get(name, 0) else math.inf

    def _size(self, truth: torch.Tensor) -> float:
        return norm(_unmasked(truth, truth))

    def _error(
        self, name: str, error: float, noise: float | None, least: float, most: float
    ) -> TensorError:
        size, allowed = self.sizes[name], self.limits
        varying = self._varying.get(name, size)
        # Around a true zero, errors are absolute.
        between = least, max(allowed.values_noise * (varying or 1), most)
        floor = allowed.values * varying + _underflow(self.counts[name])
        return self._beside(name, error, noise or 0, between, floor, size)

    def _beside(
        self,
        name: str,
        error: float,
        noise: float,
        between: tuple[float, float],
        floor: float,
        size: float,
    ) -> TensorError:
        """Return an error with its limit, for which the noise counts only `between` these two."""
        least, ceiling = between
        capped = not noise <= ceiling
        limit = self.limits.noise * max(ceiling if capped else noise, least) + floor
        found = relative(name, error, limit, noise, size)
        found.capped, found.blind = capped, 0 < size <= limit
        return found


class Gradients(Values):
    """True gradients, and their limits. An unused or frozen weight has none, which is zero."""

    def __init__(self, truths: Tensors, limits: Limits) -> None:
        super().__init__(truths, limits)
        rms = [size / math.sqrt(self.counts[name] or 1) for name, size in self.sizes.items()]
        self.largest_rms = max(rms, default=0.0)

    def distances(self, results: Tensors) -> dict[str, float]:
        extra = {name: result for name, result in results.items() if name not in self.truths}
        self.counts |= {name: result.numel() for name, result in extra.items()}
        return {
            name: distance(results[name], truth) if name in results else self.sizes[name]
            for name, truth in self.truths.items()
        } | {name: norm(result) for name, result in extra.items()}

    def slopes(self, results: Tensors) -> dict[str, float]:
        """Return each matrix's error along its true gradient, as a share of that."""
        return {
            name: _along(results[name], truth) / self.sizes[name] ** 2 - 1
            for name, truth in self.truths.items()
            if name in results and results[name].shape == truth.shape and self.sizes[name] > 1e-150
            if truth.dim() > 1 and truth.numel() >= _FEW**2
        }

    def sharpen(self, error: TensorError, slope: float, noise: float) -> None:
        """Fail a 16-bit gradient for its slope. Rounding points anywhere, and a factor does not.

        `noise` is the CPU's own slope.
        """
        limit = _SLOPE * self.limits.gradients + _LEANING * error.noise + abs(noise)
        if error.share <= 1 and abs(slope) > limit and not (error.blind or error.truly_zero):
            error.error, error.limit = abs(slope), limit
            way = "large" if slope > 0 else "small"
            error.cause = f"it is {abs(slope):.1%} too {way} along the true gradient."

    def _size(self, truth: torch.Tensor) -> float:
        return norm(truth)

    def _error(
        self, name: str, error: float, noise: float | None, least: float, most: float
    ) -> TensorError:
        size, allowed = self.sizes.get(name, 0), self.limits
        largest = self.largest_rms * math.sqrt(self.counts[name])
        floor = allowed.zero_gradient * largest
        # Such as an attention key's bias: all that arrives is rounding, on any device.
        # Or what is left behind a mask of -100, below the numbers that float32 holds well.
        is_normal = size > _underflow(self.counts[name])
        if size > floor or (noise is not None and is_normal and size > allowed.noise * noise):
            between = least, max(allowed.gradients_noise * size, most)
            return self._beside(name, error, noise or 0, between, allowed.gradients * size, size)
        found = self._beside(name, error, noise or 0, (least, max(floor, most)), 0, largest)
        found.limit = max(found.limit, floor / (largest or 1))
        found.truly_zero, found.blind = True, size > 1e-12 * largest
        return found


def noise_level(pairs: Iterable[tuple[float, float]], limits: Limits) -> float:
    """Return the CPU's error as a multiple of simulated rounding, given both for each tensor.

    The simulation shows which tensors are sensitive, but not by how much: it rounds to 16 bits even
    what autocast keeps in float32. Scaled by this, it leaves the usual tensor's limit alone.
    """
    ratios = [noise / moved for noise, moved in pairs if 0 < moved < math.inf and noise < math.inf]
    return min(statistics.median(ratios or [0]), limits.sums)


class Ties:
    """Judge the device's branches: it may take another only within rounding of a tie."""

    def __init__(self, truths: dict[str, Followed]) -> None:
        self.truths = truths

    def gaps(self, followed: dict[str, Followed]) -> dict[str, float]:
        """Return the largest error among another reference's inputs at each place."""
        gaps = {}
        for place, truth in self.truths.items():
            true, theirs = truth.input, followed.get(place, truth).input
            # After a choice that nobody follows, the two may have routed other rows here.
            is_alike = theirs.shape == true.shape
            gaps[place] = float(_unmasked(theirs - true, true).abs().max()) if is_alike else 0
        return gaps

    def errors(
        self, limits: Limits, noise: Distances, rounding: Distances | None = None
    ) -> list[TensorError]:
        """Return each branch's distance from a tie, with its limit.

        `noise` and `rounding` are `gaps`. The second caps the first, as the outputs hide a choice's
        input.
        """
        errors = []
        for place, truth in self.truths.items():
            inputs = _unmasked(truth.input, truth.input)
            rms, own = norm(inputs) / math.sqrt(inputs.numel()), noise[place]
            moved = math.inf if rounding is None else rounding.get(place, 0)
            ceiling = max(limits.values_noise * float(inputs.abs().max()), limits.sums * moved)
            limit = limits.noise * min(own, ceiling) + limits.values * rms
            errors.append(relative(f"{place} branch", truth.distance, limit, own, rms))
            errors[-1].capped = own > ceiling
        return errors


def _unmasked(values: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    """Return a copy with zeros for what is not finite, or is masked in `truth`."""
    return values.nan_to_num(0, 0, 0).masked_fill_(_masked(truth), 0)


def size_error(found: float, true: float, noise: float, limits: Limits) -> TensorError:
    """Return the error in the length of all gradients together.

    A factor shows there that one tensor's rounding would hide.
    """
    limit = limits.values * true + min(noise, limits.gradients * true)
    error = relative(WHOLE_GRADIENT, abs(found - true), limit, noise, true)
    error.evidence["scale"] = scale = found / (true or 1)
    error.remark = f"it is {scale:.3g} times as long"
    return error


def _underflow(count: int) -> float:
    """Return the norm of so many values that float32 may flush to zero."""
    return torch.finfo(torch.float32).tiny * math.sqrt(count)


def relative(name: str, error: float, limit: float, noise: float, size: float) -> TensorError:
    size = size or 1.0
    return TensorError(name, error / size, limit / size, noise / size, size)
