fn main() {
    std::process::exit(gradtape_cli::main());
}
