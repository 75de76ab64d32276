"""Tells a fault from the noise of quantisation.

No threshold on a layer's error can: a sound int8 network may end at 5 dB, and a fault in one of 512
channels may leave 25. But noise grows by small factors from a layer's inputs to its output, is
shared out among the channels, and leaves their gain at 1. A fault breaks one of the three.
"""

import math
from typing import NamedTuple

import numpy as np

from .._dtypes import NDArray
from .channels import ChannelTally, Moments
from .reports import Channel

_MOST_DROP = 4.5  # dB: the noise's power may nearly triple from a layer's inputs to its output
_DROWNED = 10  # times the signal's power, or a correlation of 0.3
_WEIGHT_NOISE = 0.03  # of the signal's power, or 15 dB: what rounding a layer's weights may add
_FEW = 16  # a channel of fewer elements has no mean or spread to speak of

_WRONG_GAIN, _NOISY_GAIN = 1.5, 4 / 3  # the first is a fault if it is surely above the second
_SURE = 6  # standard errors
_INDEPENDENT = 256  # neighbours' errors are alike, so a channel counts as no more samples
_FOLLOWS = 0.8  # the correlation below which a gain means nothing
_SCATTER = 2  # times the standard errors by which the layer's other gains stray
_OUTLIER = 12  # times the RMS error of the other channels
_LOST = 5  # times that error, for a channel of which nothing is right
_UNRELATED = 0.3  # the correlation of such a channel
_NOTABLE = 0.1  # of a channel's own power


class Noise(NamedTuple):
    """Of one layer. The first two are powers, as shares of the signal's."""

    level: float
    allowance: float  # what it may add to that of its inputs
    worst: Channel | None
    fault: str | None = None  # what is wrong with that channel

    def drop(self, inherited: float) -> float | None:
        """In dB. None if it is as noisy as can be, but so are its inputs."""
        expected = inherited + self.allowance
        if not self.level or expected == math.inf:
            return None
        return 10 * math.log10(self.level / expected) if expected else math.inf

    def failure(self, drop: float | None) -> str | None:
        if self.fault:
            return self.fault
        if drop is not None and _MOST_DROP < drop < math.inf:
            return f"it drops by {drop:.1f} dB, and noise explains {_MOST_DROP}"
        is_lost = self.level > _DROWNED or drop == math.inf
        return "it hardly follows the reference" if is_lost else None


@np.errstate(all="ignore")
def noise_of(tally: ChannelTally, step: float, same_weights: bool) -> Noise:
    """`step` is that between codes, or 0. Two quantised runs of a model have the `same_weights`."""
    every = tally.every
    # A channel's mean is mostly its bias, which would flatter a layer that has nothing else right.
    varying = (every if every.size[0] >= _FEW else every.pooled()).centred().pooled()
    level = max(_error_share(every.pooled()), _error_share(varying, about_mean=True))
    signal = float(varying.bb[0] or every.bb.sum())
    active = float(tally.active.sum() or every.size.sum())
    rounding = active * step**2 / 12 / signal if signal else 0
    allowance = rounding if same_weights else rounding + _WEIGHT_NOISE
    if tally.axis is None or every.size.size < 2 or not every.errors.any():
        return Noise(level, allowance, None)
    # The floor keeps a channel that is all but dead from being the worst.
    worst, fault = int(np.argmax(every.errors / (every.bb + 10 * every.errors.mean()))), None
    if tally.active.any() and (
        odd := _wrong_gain(tally.linear, step) or _outlier(tally, step, same_weights)
    ):
        worst, fault = odd
        level = max(level, _error_share(Moments(*(sums[worst : worst + 1] for sums in every))))
    sqnr = float(10 * np.log10(every.bb[worst] / every.errors[worst]))
    return Noise(level, allowance, Channel(tally.axis, worst, sqnr), fault)


def _error_share(moments: Moments, about_mean: bool = False) -> float:
    """Beside the weaker side, so that a gain of 2 and one of a half are equally wrong."""
    aa, bb, ab, errors = (float(x[0]) for x in (moments.aa, moments.bb, moments.ab, moments.errors))
    if not errors or (about_mean and not bb):
        return 0
    if not (ab > 0 and min(aa, bb) > 0 and math.isfinite(errors)):
        return math.inf
    # The second is what is left once the best gain is allowed for. It has no upper limit.
    return max(errors / min(aa, bb), aa / ab * bb / ab - 1 if about_mean else 0)


def _wrong_gain(linear: Moments, step: float) -> tuple[int, str] | None:
    """A line is fitted to each channel where neither side is cut off, so offsets do not count."""
    centred, size = linear.centred(), linear.size
    if not (usable := (size >= _FEW / 2) & (centred.ab > 0) & (centred.bb > 0)).any():
        return None
    noise = max(centred.errors.sum() / np.maximum(size - 1, 0).sum(), step**2 / 12)
    # In a noisy network all of a layer's gains drift together.
    slopes, weights = (centred.ab / centred.bb)[usable], np.sqrt(centred.bb[usable])
    common = np.quantile(slopes, 0.5, weights=weights, method="inverted_cdf")
    aa, bb, ab = centred.aa / common**2, centred.bb, centred.ab / common
    # Noise flattens a fitted line. So a gain above 1 is fitted one way, and one below the other.
    less, more = np.minimum(aa, bb), np.maximum(aa, bb)
    gain = ab / less
    residual = (more - gain * ab) / (size - 2)
    precision = np.sqrt(less / size * np.minimum(size, _INDEPENDENT) / np.maximum(residual, noise))
    strays = np.nan_to_num((gain - 1) * precision)[usable]
    scatter = np.quantile(strays, 0.98, method="lower")
    is_notable = linear.errors > _NOTABLE * np.minimum(linear.aa, linear.bb)
    follows = ab > _FOLLOWS * np.sqrt(less * more)
    is_off = usable & follows & is_notable & (gain > _WRONG_GAIN)
    certainty = np.nan_to_num(np.where(is_off, (gain - _NOISY_GAIN) * precision, 0))
    if certainty[channel := int(certainty.argmax())] <= max(_SURE, _SCATTER * scatter):
        return None
    factor = centred.ab[channel] / bb[channel]
    return channel, f"channel {channel} is {factor:.2g} times the reference's"


def _outlier(tally: ChannelTally, step: float, same_weights: bool) -> tuple[int, str] | None:
    errors, active, every = tally.active_errors, tally.active, tally.every
    others = np.maximum(errors.sum() - errors, 0) / (active.sum() - active)
    samples = np.maximum(active, min(_FEW, every.size[0]))
    power: NDArray = errors / samples
    varying, offsets = every.centred(), tally.active_offsets**2 / np.maximum(active, 1)
    if same_weights:
        is_odd = power > _OUTLIER**2 * others
    else:
        # Rounded weights move a whole channel by their errors' sum, so an offset counts half.
        is_odd = (errors - 0.75 * offsets) / samples > _OUTLIER**2 * others
        # A constant channel has all but no weights, and a bias scaled by theirs may overflow.
        is_constant = (every.size >= _FEW) & (varying.bb < every.size * others)
        is_odd &= (errors > _NOTABLE * every.bb) & ~(is_constant & (offsets > errors / 2))
    # A channel that is dead, or is another's, is no nearer to the reference than a constant is.
    is_strong = (active >= _FEW) & (varying.bb > _LOST**2 * others * active)
    is_unrelated = varying.ab <= _UNRELATED * np.sqrt(varying.aa * varying.bb) + 1e-6 * varying.bb
    is_odd |= is_strong & is_unrelated & (errors - offsets > 0.9 * varying.bb)
    is_odd &= power > step**2
    if not is_odd.any():
        return None
    channel = int(np.argmax(power * is_odd))
    rms, others_rms = math.sqrt(power[channel]), math.sqrt(others[channel])
    return (
        channel,
        f"channel {channel} has an RMS error of {rms:.3g}, and the others {others_rms:.3g}",
    )
