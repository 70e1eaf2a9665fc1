#[cfg(feature = "viewer")]
mod desktop;

/// The Python package names its interpreter here when it starts this program.
const OWN_PYTHON: &str = "GRADTAPE_OWN_PYTHON";

const WINDOW: Option<&dyn gradtape_cli::Window> = cfg_select! {
    feature = "viewer" => Some(&desktop::Desktop),
    _ => None,
};

fn main() {
    let own_python = std::env::var_os(OWN_PYTHON);
    // SAFETY: no other thread has started.
    unsafe { std::env::remove_var(OWN_PYTHON) };
    std::process::exit(gradtape_cli::run(own_python, WINDOW));
}
