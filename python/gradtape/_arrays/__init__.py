"""What the front ends of JAX and TensorFlow share: their arrays never change, and their steps are compiled whole."""
