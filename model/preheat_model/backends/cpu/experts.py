"""Routing: which experts each token takes, and where its rows lie while the experts compute.

A token has one slot for each expert that it chose. Slots are sorted by expert, so that an expert's weights are read
once for all of its tokens. A group is a run of one expert's slots that is short enough for one task.

A token's row of choices is its experts' numbers, then their weights. The table of groups is a count, then a record
for each possible group, then the slot of each choice.
"""

import math

from preheat_model.backends.cpu.compiling import inline, kernel
from preheat_model.backends.cpu.program import ROW_BLOCK, Instruction
from preheat_model.backends.cpu.vectors import LANES, Pointer, floats, fma, int32s, load, splat, store

_GROUP_FIELDS = 3  # A group has its expert, its first slot and its number of slots.


def table_width(num_experts: int, num_chosen: int) -> int:
    """The numbers that each token needs in the routing table."""
    return 1 + _GROUP_FIELDS * (num_experts + num_chosen) + num_chosen


@inline
def count_possible_groups(op: Instruction, num_rows: int) -> int:
    """It must not depend on the routing: a late thread counts a step's tasks after the next has overwritten that."""
    num_slots = num_rows * op.num_chosen
    return int(min(op.num_experts, num_slots) + num_slots // ROW_BLOCK)


@inline
def spread_task(op: Instruction, num_rows: int, task: int) -> int:
    """The number of a projection's task among those that have a group, or else -1.

    The empty tasks are spread evenly, so that every thread's share holds as much work.
    """
    num_groups = int32s(op.groups)[0]
    num_possible = count_possible_groups(op, num_rows)
    own = task * num_groups // num_possible
    if (task + 1) * num_groups // num_possible == own:
        return -1
    return int(own)


@inline
def group_at(op: Instruction, index: int) -> tuple[int, int, int]:
    """Its expert, its first slot, and its number of slots, which is zero past the last group."""
    table = int32s(op.groups)
    if index >= table[0]:
        return 0, 0, 0
    record = table + (1 + index * _GROUP_FIELDS)
    return int(record[0]), int(record[1]), int(record[2])


@inline
def expert_of(op: Instruction, slot: int) -> int:
    index = 0
    while True:
        expert, first, count = group_at(op, index)
        if slot < first + count or count == 0:
            return int(expert)
        index += 1


@inline
def _slots_of(op: Instruction, num_rows: int, row: int) -> Pointer:
    return int32s(op.groups) + (1 + count_possible_groups(op, num_rows) * _GROUP_FIELDS + row * op.num_chosen)


@kernel
def choose(op: Instruction, row: int, scratch: Pointer) -> None:
    """Choose a token's experts. Even scores of NaN give distinct experts that exist."""
    scores = floats(op.source) + row * op.source_width
    chosen = int32s(floats(op.target) + row * op.target_width)
    weights = floats(chosen) + op.num_chosen
    is_taken = int32s(scratch)
    for expert in range(op.num_experts):
        is_taken[expert] = 0
    for rank in range(op.num_chosen):
        best = -1
        for expert in range(op.num_experts):
            if not is_taken[expert] and (best < 0 or scores[expert] > scores[best]):
                best = expert
        is_taken[best] = 1
        chosen[rank] = best

    peak = scores[chosen[0]]
    total = 0.0
    for expert in range(op.num_experts):
        if is_taken[expert] or not op.renormalises:
            total += math.exp(scores[expert] - peak)
    for rank in range(op.num_chosen):
        scale = floats(op.scales)[chosen[rank]] if op.scales else 1.0
        weights[rank] = math.exp(scores[chosen[rank]] - peak) / total * scale


@kernel
def sort_slots(op: Instruction, num_rows: int, scratch: Pointer) -> None:
    """A counting sort, which fills the table of groups."""
    counts = int32s(scratch)
    for expert in range(op.num_experts):
        counts[expert] = 0
    for row in range(num_rows):
        chosen = int32s(floats(op.source) + row * op.source_width)
        for rank in range(op.num_chosen):
            counts[chosen[rank]] += 1

    table = int32s(op.groups)
    next_slots = counts
    num_groups = 0
    first = 0
    for expert in range(op.num_experts):
        count = counts[expert]
        num_parts = -(-count // ROW_BLOCK)
        for part in range(num_parts):
            record = table + (1 + num_groups * _GROUP_FIELDS)
            record[0] = expert
            record[1] = first + count * part // num_parts
            record[2] = count * (part + 1) // num_parts - count * part // num_parts
            num_groups += 1
        next_slots[expert] = first
        first += count
    table[0] = num_groups

    for row in range(num_rows):
        chosen = int32s(floats(op.source) + row * op.source_width)
        for rank in range(op.num_chosen):
            _slots_of(op, num_rows, row)[rank] = next_slots[chosen[rank]]
            next_slots[chosen[rank]] += 1


@kernel
def scatter(op: Instruction, num_rows: int, row: int) -> None:
    """Copies a token's inputs to each of its slots."""
    source = floats(op.source) + row * op.source_width
    for rank in range(op.num_chosen):
        target = floats(op.target) + _slots_of(op, num_rows, row)[rank] * op.target_width
        for k in range(0, op.source_width, LANES):
            store(target + k, load(source + k))


@kernel
def mix(op: Instruction, num_rows: int, row: int) -> None:
    """Sums a token's slots in the order of its choices, which no other token can change."""
    slots = _slots_of(op, num_rows, row)
    weights = floats(op.other) + (row * op.other_width + op.num_chosen)
    for k in range(0, op.target_width, LANES):
        sums = splat(0)
        for rank in range(op.num_chosen):
            sums = fma(load(floats(op.source) + (slots[rank] * op.source_width + k)), splat(weights[rank]), sums)
        store(floats(op.target) + (row * op.target_width + k), sums)
