"""Prediction on any runtime, without torch: decoding, batching, tiles, video and ONNX Runtime."""
