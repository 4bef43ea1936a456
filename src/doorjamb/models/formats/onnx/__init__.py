"""The ONNX format. Graphs are interpreted as PyTorch operations, so that they have gradients.

The existing converters all depend on torchvision. The optional `onnx` package is imported only when a file is read
or written.
"""
