//! Prints the source from which `kernels.ptx` is built.

fn main() {
    print!("{}", gradtape_gpu::kernel_source(true));
}
