"""The network as data: its Graph, the model file and its ONNX form. Nothing here imports torch."""
