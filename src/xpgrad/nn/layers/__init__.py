"""The layers. Each holds parameters and options, and computes with `nn.functional`."""
