"""How a model's sequences and optionals are told to compiled code, whose inputs and outputs are all tensors.

The model is compiled for the structure of each such input: a vector of the ranks of its tensors, or `ABSENT`. Its
tensors are then inputs of their own, the parts 0, 1, 2...

Such an output always has a part "present", and then:

- nothing more, if it is an optional that is always empty, or a sequence that is;
- a part "tensor", if it is an optional tensor;
- its items, if it is a sequence whose length is known;
- or else "joined", which holds the items stacked; or concatenated, if there are also "axis" and "lengths".
"""

ABSENT = (-1,)


def part_name(name: str, part: str | int) -> str:
    return f"{name}[{part}]"
