"""Translating a traced function of one row into an ONNX graph for a batch of any size."""
