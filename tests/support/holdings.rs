//! What a fabric's daemon holds, to compare before and after some use.

use std::fs;
use std::os::unix::fs::MetadataExt;

use serde_json::{Value, json};

use super::{Fabric, wait_until};

#[derive(Debug)]
pub struct Holdings {
    /// The descriptors other than sockets, and all that `status` counts.
    pub objects: Value,
    /// That of our own call may or may not be closed yet.
    pub sockets: usize,
    /// The daemon's heap, and the shared pages that it has touched.
    pub resident_kib: u64,
    /// The pages of its memory files, whoever has touched them.
    pub shared_kib: u64,
}

impl Holdings {
    /// The daemon may not yet have closed what it answered our own call with.
    pub fn baseline(fabric: &Fabric) -> Self {
        let samples = std::iter::repeat_with(|| Self::of(fabric)).take(5);
        samples.min_by_key(|held| held.objects[0].as_u64()).unwrap()
    }

    fn of(fabric: &Fabric) -> Self {
        let status: Value = serde_json::from_str(&fabric.ok("status --json")).unwrap();
        let daemon = format!("/proc/{}", status["daemon_pid"]);
        let (mut descriptors, mut sockets, mut shared_kib) = (0, 0, 0);
        for path in fs::read_dir(format!("{daemon}/fd")).unwrap().flatten().map(|fd| fd.path()) {
            let Ok(link) = fs::read_link(&path) else { continue };
            let link = link.to_string_lossy();
            if link.contains("softib-message") {
                continue;
            }
            *(if link.starts_with("socket:") { &mut sockets } else { &mut descriptors }) += 1;
            if link.starts_with("/memfd:") {
                shared_kib += path.metadata().map_or(0, |file| file.blocks() / 2);
            }
        }
        let memory = fs::read_to_string(format!("{daemon}/status")).unwrap();
        let kib = |kind| {
            let value = memory.lines().find_map(|line| line.strip_prefix(kind)?.strip_suffix("kB"));
            value.unwrap().trim().parse::<u64>().unwrap()
        };
        let fields = [
            "reserved_bytes",
            "cm_ids",
            "communication_ids",
            "listeners",
            "processes",
            "qps",
            "sdp_sockets",
        ];
        Self {
            objects: json!([descriptors, fields.map(|field| &status[field])]),
            sockets,
            resident_kib: kib("RssAnon:") + kib("RssShmem:"),
            shared_kib,
        }
    }

    /// Waits until the daemon has the same objects again, and an `acceptable` amount of the rest.
    #[track_caller]
    pub fn wait_for_return(&self, fabric: &Fabric, acceptable: impl Fn(&Self) -> bool) {
        println!("before: {self:?}");
        let mut last = String::new();
        wait_until("the daemon to be as it was", || {
            let now = Self::of(fabric);
            if std::mem::replace(&mut last, format!("{now:?}")) != last {
                println!("now: {last:.400}");
            }
            now.objects == self.objects && acceptable(&now)
        });
    }
}
