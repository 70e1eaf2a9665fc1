"""What the tests that hold the engine against PyTorch share."""
