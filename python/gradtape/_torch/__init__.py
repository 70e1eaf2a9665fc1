"""The PyTorch front end. Its native half is `python/src/torch`."""
