//! Prints the source from which the named PTX file is built.

fn main() {
    let wanted = std::env::args().nth(1).unwrap_or_default();
    gradtape_gpu::cuda_sources().iter().filter(|(file, _)| *file == wanted).for_each(|(_, source)| print!("{source}"));
}
