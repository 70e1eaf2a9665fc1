//! Reading a trace from a server that says whatever it likes.

use std::path::Path;
use tempfile::TempDir;

/// Stands in for ssh. It ignores the requests, and answers with the file `answers`.
const SSH: &str = r#"sh -c 'exec 3<&0; cat <&3 >/dev/null 2>&1 & cat "$XDG_CACHE_HOME/answers"'"#;

pub struct Server(TempDir);

impl Server {
    /// # Safety
    ///
    /// It sets environment variables, so no other thread may be using those.
    pub unsafe fn new() -> Server {
        let folder = tempfile::Builder::new().prefix("forged-").tempdir().unwrap();
        for (name, value) in [("GRADTAPE_SSH", SSH.as_ref()), ("XDG_CACHE_HOME", folder.path().as_os_str())] {
            // SAFETY: the caller vouches for it.
            unsafe { std::env::set_var(name, value) };
        }
        Server(folder)
    }

    /// Whether these answers still gave a diagnosis.
    pub fn says(&self, answers: &[u8]) -> bool {
        let _ = std::fs::remove_dir_all(self.0.path().join("gradtape"));
        std::fs::write(self.0.path().join("answers"), answers).unwrap();
        crate::read(Path::new("forged:run.tape"))
    }
}
