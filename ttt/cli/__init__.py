"""The `ttt` command: parse, call, print. Torch is imported only by commands that load a model."""
