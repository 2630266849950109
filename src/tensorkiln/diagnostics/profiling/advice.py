"""What a profile means, in plain words, and what to do about it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from tensorkiln import settings, targets
from tensorkiln.diagnostics.naming import counted
from tensorkiln.diagnostics.profiling.profile import Advice, DispatchProfile, Profile
from tensorkiln.errors import Code
from tensorkiln.library.cpu.gemm.microkernels import NAMES, rates_of
from tensorkiln.runtime.artifact.program import split_kind

#: What takes a smaller share of a run is not worth anybody's time.
_NOTABLE = 0.03
#: Below this share of the roofline, a kernel is slow for some other reason than the machine's limits.
_SLOW = 0.25
#: A smaller speed-up is not worth any loss of precision.
_CLEAR_GAIN = 1.25
_PRODUCTS = ("matmul", "conv", "attention")

#: For each reason that the schedule gives for storing a tensor.
_REMEDIES_FOR_STORING: dict[str | None, str] = {
    Code.STORED_FOR_LAYOUT: "Remove the Transpose in front of it, or keep one layout in this part of the model.",
    Code.STORED_WHOLE: "Pass the tensor on as it is: slice, join or transpose it where it is used instead.",
    Code.STORED_AS_OUTPUT: "Drop outputs that are not needed, and keep the others in the layout they are computed in.",
    Code.STORED_FOR_UPDATE: "Scatter into a smaller tensor. If it is an input, use Model.stream, or pass it as out=.",
    Code.STORED_FOR_READERS: "Recomputing it for each reader would cost more. Only a smaller tensor makes it cheaper.",
    Code.STORED: "Put the arithmetic right behind the matmul, conv or norm that feeds it, where it fuses for free.",
}


def advise(profile: Profile, *, is_guarded: bool = False) -> list[Advice]:
    """From the most costly down."""
    kernel_rules = (_generic_kernels, _unfused, _other_remarks, _memory_bound, _slow_products, _narrower_arithmetic)
    rules = (*kernel_rules, _idle_threads, _device_overhead if profile.device else _overhead)
    found = [advice for rule in rules for advice in rule(profile) if advice.share >= _NOTABLE]
    return [*_measurement_problems(profile, is_guarded), *sorted(found, key=lambda advice: -advice.share)]


def _measurement_problems(profile: Profile, is_guarded: bool) -> Iterator[Advice]:
    """What makes every other figure misleading."""
    if is_guarded:
        message = "Every buffer is being checked around every dispatch."
        yield Advice("debug mode", profile.overhead, message, f"Unset {settings.DEBUG_VARIABLE}.")
    if _is_disturbed(profile):
        message = "Other work is using this machine's cores, so the times are too long or its limits too low."
        yield Advice("busy machine", profile.interrupted, message, "Profile again when it is idle.")
    best = targets.host()
    if not profile.device and best.vector_bytes > (used := targets.named(profile.target)).vector_bytes:
        message = f"The code is for {used.name}, and this machine has the wider vectors of {best.name}."
        yield Advice("old instruction set", 1.0, message, f"Compile with the target {best.name} as well.")


def _is_disturbed(profile: Profile) -> bool:
    return profile.interrupted > 5 * _NOTABLE or not profile.roofline.is_reliable


def _generic_kernels(profile: Profile) -> Iterator[Advice]:
    by_kind = defaultdict(list)
    for each in profile.dispatches:
        if _efficiency([each]) < _SLOW and Code.GENERIC_KERNEL in each.remark_codes:
            by_kind[each.kind].append(each)
    for kind, slow in by_kind.items():
        yield _about(
            "generic kernel",
            profile,
            slow,
            f"'{kind}' has no tuned kernel for this case. Its loops reach {_efficiency(slow):.0%} of the roofline.",
            "Say the same with Conv, MatMul, Softmax or a reduction, in fp32, or apply it to a smaller tensor.",
        )


def _unfused(profile: Profile) -> Iterator[Advice]:
    by_reason = defaultdict(list)
    for each in profile.dispatches:
        for remark, code in zip(each.remarks, each.remark_codes, strict=True):
            if code in _REMEDIES_FOR_STORING:
                by_reason[each.kind == "copy", remark, code].append(each)
    for (is_copy, remark, code), stored in by_reason.items():
        what = "A copy that computes nothing" if is_copy else "Elementwise work"
        message = f"{what} could not be fused into a neighbour. Its result is {remark}."
        yield _about("copy" if is_copy else "not fused", profile, stored, message, _REMEDIES_FOR_STORING[code])


def _other_remarks(profile: Profile) -> Iterator[Advice]:
    """Such as why a layer was left in floats."""
    by_remark = defaultdict(list)
    for each in profile.dispatches:
        for remark, code in zip(each.remarks, each.remark_codes, strict=True):
            if code not in (Code.GENERIC_KERNEL, Code.SPLIT_K, *_REMEDIES_FOR_STORING):
                by_remark[remark].append(each)
    for remark, dispatches in by_remark.items():
        remedy = "Change these layers in the model if their time matters."
        yield _about("remark", profile, dispatches, f"The compiler notes of these dispatches: {remark}.", remedy)


def _memory_bound(profile: Profile) -> Iterator[Advice]:
    bound = [
        each
        for each in profile.dispatches
        if each.bound == "memory" and _efficiency([each]) >= _SLOW and not each.remarks
    ]
    if seconds := sum(each.seconds for each in bound):
        moved = sum(each.bytes for each in bound)
        remedy = f"use precision='{'fp16' if profile.device else 'int8'}'"
        if any(each.kind.endswith(" weights") for each in bound):
            remedy = "use weights of fewer bits"
        yield _about(
            "memory bound",
            profile,
            bound,
            f"These layers wait for memory: they move {moved / 1e6:,.1f} MB at {moved / seconds / 1e9:.0f} GB/s, "
            f"with {sum(each.flops for each in bound) / moved:.1f} operations for each byte.",
            f"Run larger batches, so that each weight is read once for more work, or {remedy}.",
        )


def _slow_products(profile: Profile) -> Iterator[Advice]:
    slow = [
        each
        for each in profile.dispatches
        if split_kind(each.kind)[1] in _PRODUCTS and each.calls and _efficiency([each]) < _SLOW and not each.remarks
    ]
    if slow and not _is_disturbed(profile):
        yield _about(
            "small or awkward sizes",
            profile,
            slow,
            f"Tuned kernels reach only {_efficiency(slow):.0%} of the roofline: their sizes leave register tiles "
            "part empty, or too little work for each call.",
            "Run larger batches, and tell the compiler the sizes, with shapes= or example_inputs=.",
        )


def _narrower_arithmetic(profile: Profile) -> Iterator[Advice]:
    """By each product's roofline, with the target's rate and half the bytes. The rest of its time stays."""
    is_reduced = any(name in split_kind(each.kind)[0] for each in profile.dispatches for name in NAMES.values())
    if profile.device or is_reduced:
        return
    rates = rates_of(targets.named(profile.target))
    products = [each for each in profile.dispatches if each.kind in _PRODUCTS and not each.remarks]

    def speedup(rate: float) -> float:
        shares = ((each, max(each.arithmetic_seconds / rate, each.memory_seconds / 2)) for each in products)
        saved = sum(
            min(each.least_seconds, each.seconds) * (1 - least / each.least_seconds) for each, least in shares if least
        )
        return profile.seconds / (profile.seconds - saved)

    gains = {
        name: gain for name in ("int16", "bf16") if name in rates and (gain := speedup(rates[name])) >= _CLEAR_GAIN
    }
    if gains:
        estimates = ", and ".join(
            f"up to {gain:.1f} times as fast with precision='{name}'" for name, gain in gains.items()
        )
        message = f"These products are in fp32. On this target the model could be {estimates}."
        remedy = "Time each precision, and see its error on real inputs, with `kiln bench --precisions all`."
        yield _about("narrower arithmetic", profile, products, message, remedy)


def _idle_threads(profile: Profile) -> Iterator[Advice]:
    if profile.imbalance < 5 * _NOTABLE:
        return
    waiting = sorted(profile.dispatches, key=lambda each: -each.idle_seconds)
    uncut = sum(each.idle_seconds for each in waiting if each.tasks < profile.threads)
    if uncut > profile.imbalance * profile.seconds / 2:
        cause, remedy = "the dispatches are too small to share out", "Run larger batches, or several calls at once."
    else:
        cause = "some finish their share late, as when other work takes their cores"
        remedy = "Stop the other work, or use fewer threads."
    message = f"The {profile.threads} threads wait for {profile.imbalance:.0%} of the time, since {cause}."
    numbers = tuple(each.number for each in waiting if each.idle_seconds > each.seconds / 4)
    yield Advice("idle threads", profile.imbalance, message, remedy, numbers)


def _overhead(profile: Profile) -> Iterator[Advice]:
    if profile.overhead >= 3 * _NOTABLE:
        calls = counted(sum(each.calls for each in profile.dispatches), "dispatch")
        message = f"{profile.overhead * profile.seconds * 1e6:,.0f} microseconds of each run lie outside its {calls}."
        remedy = "Do more in each call, and pass contiguous NumPy arrays of the declared types, which need no copy."
        yield Advice("host overhead", profile.overhead, message, remedy)


def _device_overhead(profile: Profile) -> Iterator[Advice]:
    if (device := profile.device) is None:
        return
    launches = counted(device.launches, "launch")
    moved, outside = (device.upload_bytes + device.download_bytes) / 1e6, profile.overhead * profile.seconds
    keep = "keep tensors there between calls, with to_device, keep_on_device=True or Model.stream"
    if outside > profile.kernel_seconds:
        message = (
            f"The job is too small for this device. Its kernels take {_microseconds(profile.kernel_seconds)}, "
            f"its transfers {_microseconds(device.transfer_seconds)}, "
            f"and its {launches} and the waits for them {_microseconds(outside - device.transfer_seconds)}."
        )
        remedy = f"Give it larger batches, {keep + ', ' if moved else ''}or run the model with device='cpu'."
        yield Advice("too small for the device", profile.overhead, message, remedy)
        return
    if (share := device.transfer_seconds / profile.seconds) >= 3 * _NOTABLE:
        message = f"Moving {moved:,.1f} MB to and from the device takes {_microseconds(device.transfer_seconds)}."
        yield Advice("transfers", share, message, f"Ask only for the outputs that you need, and {keep}.")
    if (share := device.gap_seconds / profile.seconds) >= 3 * _NOTABLE:
        message = f"The device is idle for {_microseconds(device.gap_seconds)} between its {launches}."
        remedy = "Run larger batches. The host waits for each size or condition that depends on data, so avoid those."
        yield Advice("launch gaps", share, message, remedy)


def _microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.0f} microseconds"


def _about(kind: str, profile: Profile, dispatches: Iterable[DispatchProfile], message: str, remedy: str) -> Advice:
    slowest = sorted((each for each in dispatches if each.calls), key=lambda each: -each.seconds)
    share = sum(each.seconds for each in slowest) / profile.seconds
    return Advice(kind, share, message, remedy, tuple(each.number for each in slowest))


def _efficiency(dispatches: list[DispatchProfile]) -> float:
    """Their share of the roofline while threads work on them. Waiting is a finding of its own."""
    working = sum(each.seconds - each.idle_seconds for each in dispatches)
    return sum(each.least_seconds for each in dispatches) / (working or 1)
