"""ONNX and torch.export, for the user and for the planner's timing alike."""
