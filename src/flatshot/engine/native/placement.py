"""Decides which steps run when, and where in memory their buffers lie."""

from collections.abc import Collection, Sequence

from flatshot.engine.native.steps import FAULT, Buffer, Step

Places = dict[Buffer, tuple[int, int]]
"""Each buffer's tensor, by its number in a call, and its offset there in bytes."""


def needed(steps: Sequence[Step], outputs: Collection[Buffer]) -> list[Step]:
    wanted, kept = set(outputs), []
    for step in reversed(steps):
        if not wanted.isdisjoint(step.written):
            wanted.update(step.buffers)
            kept.append(step)
    return kept[::-1]


def split(steps: Sequence[Step], late: Collection[Buffer]) -> tuple[list[Step], list[Step]]:
    """The steps that can run without the `late` buffers, and the rest."""
    waiting, first, second = set(late), [], []
    for step in steps:
        if waiting.isdisjoint(step.buffers):
            first.append(step)
        else:
            second.append(step)
            waiting |= step.written
    return first, second


def with_their_inputs(steps: Sequence[Step], spare: Sequence[Step]) -> list[Step]:
    """`steps`, each just after those of the `spare` ones that it needs."""
    writers, ordered = {buffer: step for step in spare for buffer in step.written}, dict[Step, None]()

    def take(step: Step) -> None:
        for buffer in step.buffers:
            if (writer := writers.get(buffer, step)) is not step and writer not in ordered:
                take(writer)
        ordered[step] = None

    for step in steps:
        take(step)
    return list(ordered)


def handed_on(first: Collection[Step], second: Sequence[Step]) -> list[Buffer]:
    written = {buffer for step in first for buffer in step.written}
    return list(dict.fromkeys(buffer for step in second for buffer in step.buffers if buffer in written))


def gather(buffers: Sequence[Buffer]) -> Buffer:
    """Makes them parts of one."""
    whole = Buffer(0)
    for buffer in buffers:
        buffer.part_of, buffer.offset = whole, whole.nbytes
        whole.nbytes += buffer.aligned_bytes
    return whole


def place(steps: Sequence[Step], given: Sequence[Buffer]) -> tuple[Places, int]:
    """The buffers that are not `given` share one more tensor. Returns its size too.

    Each takes the lowest room that is free for as long as it is used.
    """
    numbers = {buffer: number for number, buffer in enumerate(given)}
    last_step = {buffer: step for step in steps for buffer in step.buffers}
    places = {each: (numbers[each.whole], each.offset) for each in last_step if each.whole in numbers}
    offsets: dict[Buffer, int] = {}
    alive: list[Buffer] = []
    for step in steps:
        for buffer in step.buffers:
            if buffer not in places and buffer not in offsets and buffer is not FAULT:
                offset = 0
                for other in sorted(alive, key=offsets.__getitem__):
                    if offset + buffer.nbytes <= offsets[other]:
                        break
                    offset = max(offset, offsets[other] + other.aligned_bytes)
                offsets[buffer] = offset
                alive.append(buffer)
        alive = [buffer for buffer in alive if last_step[buffer] is not step]
    size = max((offset + buffer.aligned_bytes for buffer, offset in offsets.items()), default=0)
    return places | {buffer: (len(given), offset) for buffer, offset in offsets.items()}, size
