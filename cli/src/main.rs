fn main() {
    std::process::exit(gradtape_cli::run(std::env::args_os(), None));
}
