"""Routine cases for recurrent layers, indexing, selection and sampling. ONNX Runtime can run every one."""

import numpy as np
from routine_cases import case


def recurrent(g, op, steps, batch, units, lengths=None, has_state=True, **options):
    directions, rows = 1 + (options.get("direction") == "bidirectional"), {"LSTM": 4, "GRU": 3, "RNN": 1}[op] * units
    w, r = (g.const(g.normal(directions, rows, depth) / np.sqrt(depth)) for depth in (5, units))
    inputs = [g.tensor(steps, batch, 5, open_axes=(0, 1)), w, r]
    if has_state:
        inputs += [g.const(g.normal(directions, 2 * rows)), "" if lengths is None else g.feed(np.int32(lengths))]
        inputs += [g.tensor(directions, batch, units, open_axes=(1,)) for _ in range(1 + (op == "LSTM"))]
        inputs += [g.const(g.normal(directions, 3 * units))] * (op == "LSTM")
    return g.op(op, *inputs, results=2 + (op == "LSTM"), hidden_size=units, **options)


@case((1, 1, 32, "forward"), (3, 7, 19, "bidirectional"), (2, 101, 3, "reverse"))
def lstm(g, steps, batch, units, direction):
    return recurrent(g, "LSTM", steps, batch, units, has_state=batch < 100, direction=direction)


@case((0,), (1,))
def gru(g, linear):
    return recurrent(g, "GRU", 4, 3, 16, [4, 0, 2], direction="bidirectional", linear_before_reset=linear)


@case()
def recurrent_options(g):
    unusual = {"activations": ["HardSigmoid", "ScaledTanh", "Softsign", "Sigmoid", "Affine", "Elu"], "clip": 1.5}
    unusual |= {"activation_alpha": [0.3, 1.2, 0.7, 0.9], "activation_beta": [0.4, 0.8, 0.1]}
    return [
        *recurrent(g, "LSTM", 3, 2, 17, [1, 3], direction="bidirectional", input_forget=1, **unusual),
        *recurrent(g, "RNN", 3, 2, 9, [3, 2], direction="reverse", activations=["Relu"]),
    ]


@case(("constant",), ("edge",), ("reflect",), ("wrap",))
def pad(g, mode):
    x, line = g.image(2, 3, 5, 19), g.tensor(2, 21, open_axes=(0, 1))
    missing = g.ints(11)
    return [
        g.Pad(x, g.ints(0, 0, 2, 3, 0, 0, 4, 18), g.feed(np.array(1.5, np.float32)), mode=mode),
        g.Pad(x, g.ints(0, 1, -1, 0, 1, 2, 1, 0), mode=mode),
        g.Pad(line, g.Concat(g.ints(1), missing, axis=0), "", g.ints(-1), mode=mode),
    ]
