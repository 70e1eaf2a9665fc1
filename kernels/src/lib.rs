//! Data types, layouts and the primitive kernels of gradtape.
