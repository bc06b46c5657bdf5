//! The environment, `libsdp.conf`, and the log that it asks for.

use std::ffi::CString;
use std::fmt::Arguments;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::OnceLock;

use rustix::fs::{Mode as Permissions, OFlags};
use softib_control::{Failure, SdpSettings, Settings, complain};
use softib_sdp::{LogDestination, Mode, Role};

/// OFED's levels.
pub mod level {
    pub const ERROR: u8 = 9;
    pub const WARNING: u8 = 8;
    pub const SUMMARY: u8 = 7;
    pub const MATCH: u8 = 4;
}

/// This process's settings.
pub struct Choices {
    pub fabric: Result<Settings, Failure>,
    pub sdp: SdpSettings,
    program: String,
}

/// Read when the library is loaded, because programs such as nginx and PostgreSQL overwrite their
/// environment, and others clear it.
pub fn choices() -> &'static Choices {
    static CHOICES: OnceLock<Choices> = OnceLock::new();
    CHOICES.get_or_init(|| {
        let (sdp, complaints) = SdpSettings::from_environment();
        complaints.iter().for_each(|complaint| complain(complaint));
        let path = std::env::args_os().next().map(PathBuf::from).unwrap_or_default();
        let program = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Choices { fabric: Settings::from_environment(), sdp, program }
    })
}

/// `address` is asked for only if a rule needs it.
pub fn mode_for(role: Role, address: impl FnOnce() -> Option<SocketAddr>) -> Mode {
    let Choices { sdp, program, .. } = choices();
    let Some(address) = sdp.config.has_rules(role).then(address).flatten() else { return sdp.mode };
    let mode = sdp.config.mode(role, program, address).unwrap_or(sdp.mode);
    log(level::MATCH, format_args!("{role:?} {address} has mode {mode}"));
    mode
}

pub fn log(level: u8, text: Arguments) {
    let Choices { sdp, program, .. } = choices();
    if level < sdp.config.log_level {
        return;
    }
    let line = format!("{}[{}]: {text}", program.escape_debug(), std::process::id());
    crate::errno::preserved(|| match &sdp.config.log_destination {
        LogDestination::Stderr => complain(&line),
        LogDestination::Syslog => {
            let line = CString::new(format!("libsdp: {line}")).unwrap_or_default();
            let priority = if level >= level::WARNING { libc::LOG_WARNING } else { libc::LOG_INFO };
            // SAFETY: the format takes one C string.
            unsafe { libc::syslog(priority, c"%s".as_ptr(), line.as_ptr()) };
        }
        LogDestination::File(name) => append(name, &line).unwrap_or_else(|error| {
            complain(&format!("cannot write to the log file {name}: {error}: {line}"));
        }),
    });
}

/// A bare name goes where OFED puts it. That may be in /tmp, so the file must be our own.
fn append(name: &str, line: &str) -> crate::Result<()> {
    let uid = rustix::process::geteuid().as_raw();
    let path = match uid {
        _ if name.contains('/') => name.to_owned(),
        0 => format!("/var/log/{name}"),
        _ => format!("/tmp/{name}.{uid}"),
    };
    let flags =
        OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE | OFlags::CLOEXEC | OFlags::NOFOLLOW;
    let file =
        rustix::fs::open(path, flags | OFlags::NONBLOCK, Permissions::RUSR | Permissions::WUSR)?;
    if rustix::fs::fstat(&file)?.st_uid != uid {
        return Err(rustix::io::Errno::PERM);
    }
    rustix::io::write(&file, format!("{line}\n").as_bytes()).map(drop)
}
