"""TensorFlow's graphs, through tf2onnx.

    saved_model, functions   find a graph and the values of its variables, without running any of it
    inlining                 copies it into one flat graph, with `control`, `tensor_lists` and `lowerings`
    conversion               has tf2onnx convert that graph's operators, and nests the bodies again

tf2onnx thus sees no weights, calls or control flow, and none of its optimisers runs.
"""
