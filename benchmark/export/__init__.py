"""The parts of benchmark.export: tracing a policy into an ONNX graph, and checking the result."""
