"""Importers that build a Network from arrays (conv1d, WaveNet) or from an ONNX model."""
