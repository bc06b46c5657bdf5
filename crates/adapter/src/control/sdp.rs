//! What libsdp and the `softib` command ask of the daemon about SDP, and their settings.

use std::env;
use std::ffi::{CStr, CString};
use std::net::SocketAddr;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use softib_sdp::{Config, Mode};

use super::{Call, Connection, Settings, parse_switch, variables};

/// The hidden subcommand that carries on a connection whose socket has left libsdp's hands.
pub const RELAY_SUBCOMMAND: &str = "relay";
const DEFAULT_CONFIG: &str = "/etc/libsdp.conf";
/// Far beyond any list of rules.
const LONGEST_CONFIG: u64 = 4 << 20;

/// An `end` is the number of a record in the region's memory.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum SdpRequest {
    /// Links it to its peer, now or when that offers too.
    Offer {
        end: u64,
    },
    Listen {
        end: u64,
        dual_stack: bool,
    },
    /// Fails unless a listener would take SDP there. With `anywhere`, another host may have one,
    /// and the answer is the address to reach that from.
    FindListener {
        address: SocketAddr,
        anywhere: bool,
    },
    /// Links it to a new end, which the listener's `accept` will claim. If that takes packets,
    /// the end changes its state later.
    Connect {
        end: u64,
    },
    /// Answered with the end of an inherited socket, if that is still in use.
    Find {
        inode: u64,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SdpCall {
    /// The nonce of the memory that the caller has.
    pub region: u64,
    pub node: String,
    pub device: Option<String>,
    pub request: SdpRequest,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SdpFile {
    Sockets,
    Statistics,
    Trace,
}

impl SdpFile {
    pub const ALL: [Self; 3] = [Self::Sockets, Self::Statistics, Self::Trace];

    /// Where OFED has it. The daemon writes it to the same path under the fabric's home.
    pub fn path(self) -> &'static str {
        match self {
            Self::Sockets => "/proc/net/sdp",
            Self::Statistics => "/proc/net/sdpstats",
            Self::Trace => "/proc/net/sdpprf",
        }
    }

    /// Has the daemon bring it up to date, if `path` is one of them.
    pub fn refresh(settings: &Settings, path: &CStr) -> Option<Self> {
        let file = Self::ALL.into_iter().find(|file| file.path().as_bytes() == path.to_bytes())?;
        let mut daemon =
            Connection::open_or_start(&settings.location, &settings.executable).ok()?;
        daemon.call(&Call::WriteSdpFile(file)).ok().map(|_| file)
    }
}

/// The file that stands for `path`, up to date.
pub fn sdp_report_path(settings: &Settings, path: &CStr) -> Option<CString> {
    let mut home = settings.location.home().into_os_string();
    home.push(SdpFile::refresh(settings, path)?.path());
    CString::new(home.into_vec()).ok()
}

/// What `softib stat` and `softib trace` ask. Each is answered with a descriptor that holds text.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum SdpQuery {
    Statistics { json: bool, reset: bool },
    Trace { json: bool, clear: bool, switch: Option<bool> },
}

#[derive(Clone, Debug, Default)]
pub struct SdpSettings {
    /// Where no rule matches.
    pub mode: Mode,
    pub eager: bool,
    pub config: Config,
}

impl SdpSettings {
    /// Also gives a sentence for each thing that is wrong, and was left out.
    pub fn from_environment() -> (Self, Vec<String>) {
        let (mut settings, mut complaints) = (Self::default(), Vec::new());
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
        let text = |name| variable(name).map(|value| value.to_string_lossy().into_owned());
        let mode = text(variables::MODE).map(|text| text.parse().map(|mode| settings.mode = mode));
        let eager =
            text(variables::EAGER).map(|text| parse_switch(&text).map(|on| settings.eager = on));
        for (name, outcome) in [(variables::MODE, mode), (variables::EAGER, eager)] {
            complaints
                .extend(outcome.and_then(Result::err).map(|cause| format!("{name}: {cause}")));
        }
        if ["SIMPLE_LIBSDP", "ALWAYS_USE_SDP"].into_iter().any(|name| env::var_os(name).is_some()) {
            return (Self { mode: Mode::Sdp, ..settings }, complaints);
        }

        let named = variable("LIBSDP_CONFIG_FILE").map(PathBuf::from);
        let path = named.clone().unwrap_or_else(|| DEFAULT_CONFIG.into());
        match read_config(&path) {
            Ok(bytes) => {
                let bad;
                (settings.config, bad) = Config::parse(&bytes);
                complaints.extend(bad.iter().map(|bad| format!("{}:{bad}", path.display())));
            }
            Err(error) if named.is_none() && error.kind() == std::io::ErrorKind::NotFound => {}
            Err(error) => complaints.push(format!("cannot read {}: {error}", path.display())),
        }
        (settings, complaints)
    }
}

fn read_config(path: &std::path::Path) -> std::io::Result<Vec<u8>> {
    use std::io::Read;
    let mut bytes = Vec::new();
    match std::fs::File::open(path)?.take(LONGEST_CONFIG + 1).read_to_end(&mut bytes)? as u64 {
        ..=LONGEST_CONFIG => Ok(bytes),
        _ => Err(std::io::Error::other("it is longer than 4 MiB")),
    }
}
