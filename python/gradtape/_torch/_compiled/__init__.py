"""Code made by `torch.compile`. Each call is watched from outside, and run again op by op when it matters."""
