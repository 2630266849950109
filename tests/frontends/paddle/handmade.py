"""The parts of Paddle's files that we read ourselves, written without Paddle."""

import json
import struct


def program(**parameters):
    operators = [
        {"#": "p", "A": [0, 1, 1, name], "O": {"%": number, "TT": {"D": [{}, shape]}}, "OA": [1, 0, 1]}
        for number, (name, shape) in enumerate(parameters.items())
    ]
    operators.append({"#": "1.fetch", "A": [{"N": "name", "AT": {"D": "y"}}], "I": [{"%": 0}], "O": [{"%": 9}]})
    content = {"base_code": {"magic": "pir"}, "program": {"regions": [{"blocks": [{"ops": operators}]}]}}
    return json.dumps(content).encode()


def weights(*shapes):
    """Of float32, with sizes under 128."""
    content = b""
    for rows, columns in shapes:
        content += struct.pack("<IQII6B", 0, 0, 0, 6, 8, 5, 16, rows, 16, columns) + bytes(4 * rows * columns)
    return content


PROGRAM, WEIGHTS = program(w=[3, 4], b=[1, 4]), weights((1, 4), (3, 4))
