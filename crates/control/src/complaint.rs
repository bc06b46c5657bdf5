//! What a preloaded library says on its program's standard error.

/// Writes one line to the program's stderr, in one piece.
pub fn complain(text: &str) {
    let stderr = rustix::stdio::stderr();
    // A write past `ulimit -f` would end the program with SIGXFSZ.
    if let Some(limit) = rustix::process::getrlimit(rustix::process::Resource::Fsize).current
        && let Ok(file) = rustix::fs::fstat(stderr)
        && rustix::fs::FileType::from_raw_mode(file.st_mode).is_file()
        && file.st_size as u64 >= limit
    {
        return;
    }
    let _ = rustix::io::write(stderr, format!("softib: {text}\n").as_bytes());
}
