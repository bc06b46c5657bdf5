//! What libsdp and the `softib` command ask of the daemon about SDP, and their settings.

use std::env;
use std::ffi::{CStr, CString};
use std::net::SocketAddr;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use softib_sdp::{Config, Mode};

use super::limits::parse_size;
use super::{Call, Connection, Settings, parse_switch, variables};

const DEFAULT_CONFIG: &str = "/etc/libsdp.conf";
/// Far beyond any list of rules.
const LONGEST_CONFIG: u64 = 4 << 20;

/// The most memory that a fabric's connections take, unless `SOFTIB_SDP_MEMORY` says otherwise.
const DEFAULT_MEMORY: u64 = 1 << 30;

/// A process's part in [`Call::JoinSdp`]. Its channel, its ledger and a waker come with it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SdpProcess {
    /// The `--require-traffic` run that it counts for.
    pub run: u64,
}

/// How a link's bytes go on as packets.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum SdpBridge {
    /// To the socket of this fabric that has this cookie.
    Local(u64),
    Remote,
}

/// A socket that has a new link.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SdpSocket {
    /// Of its record, in the page that comes with it.
    pub index: u32,
    pub cookie: u64,
    pub inode: u64,
    /// Its own, and its peer's.
    pub addresses: [SocketAddr; 2],
    pub is_passive: bool,
    /// Other processes hold it too, and may ask for the link.
    pub is_shared: bool,
    pub bridge: Option<SdpBridge>,
}

/// What a process says on its channel. A link is named by its serial. The daemon answers only on a
/// socket that comes with a message for that.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum SdpMessage {
    /// With the record's page, and the link's file.
    Linked(u64, SdpSocket),
    /// This process holds that link's socket too.
    Holds(u64),
    /// With the socket, as proof. Answered with the link's file.
    Fetch(u64),
    /// This process has done with the link.
    Released(u64),
    /// With the socket, before bytes go into its ring. The daemon may have to repeat them on it.
    Lend(u64),
    /// The daemon is to close its descriptor of the socket as soon as no byte needs that.
    Reclaim(u64),
    /// The process is not to end before the other host has all of this link's bytes.
    Awaits(u64),
    /// A bridged link has news.
    Ring(u64),
    /// Answered with the node's address, if SDP to there goes to another host.
    Route(SocketAddr),
}

/// One of OFED's SDP files in `/proc/net`.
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

/// A process's SDP settings, from its environment and `libsdp.conf`.
#[derive(Clone, Debug)]
pub struct SdpSettings {
    /// Where no rule matches.
    pub mode: Mode,
    pub eager: bool,
    /// The cap on the memory of the fabric's connections, in bytes.
    pub memory: u64,
    pub config: Config,
}

impl SdpSettings {
    /// Reads the settings. Also gives a sentence for each thing that is wrong, and was left out.
    pub fn from_environment() -> (Self, Vec<String>) {
        let (mode, config) = Default::default();
        let mut settings = Self { mode, eager: false, memory: DEFAULT_MEMORY, config };
        let mut complaints = Vec::new();
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
        let text = |name| variable(name).map(|value| value.to_string_lossy().into_owned());
        let mode = text(variables::MODE).map(|text| text.parse().map(|mode| settings.mode = mode));
        let eager =
            text(variables::EAGER).map(|text| parse_switch(&text).map(|on| settings.eager = on));
        let memory = text(variables::SDP_MEMORY).map(|text| {
            let bytes =
                parse_size(&text).ok_or_else(|| format!("{text:?} is not a size such as 512M"));
            bytes.map(|bytes| settings.memory = bytes)
        });
        let outcomes =
            [(variables::MODE, mode), (variables::EAGER, eager), (variables::SDP_MEMORY, memory)];
        for (name, outcome) in outcomes {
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
