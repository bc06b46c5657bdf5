//! FIFOs that carry events. Reading one behaves as reading the kernel's event file does: it can
//! be polled, made non-blocking, interrupted and cancelled.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustc_hash::{FxHashMap, FxHashSet};
use rustix::fs::{CWD, FileType, Mode, OFlags};
use softib_adapter::control::Location;

struct Channel {
    fifo: OwnedFd,
    /// Events that did not fit yet.
    backlog: VecDeque<u64>,
}

pub struct Channels {
    home: PathBuf,
    channels: FxHashMap<u32, Channel>,
    backlogged: FxHashSet<u32>,
}

/// Makes a FIFO. Gives the daemon's end, which never blocks, and the end that the program reads.
pub fn open_fifo(path: &Path) -> io::Result<(OwnedFd, OwnedFd)> {
    rustix::fs::mknodat(CWD, path, FileType::Fifo, Mode::RUSR | Mode::WUSR, 0)?;
    let open = |flags| rustix::fs::open(path, flags | OFlags::CLOEXEC, Mode::empty());
    let ends =
        open(OFlags::RDWR | OFlags::NONBLOCK).and_then(|own| Ok((own, open(OFlags::RDONLY)?)));
    Ok(ends.inspect_err(|_| drop(std::fs::remove_file(path)))?)
}

impl Channels {
    pub fn new(home: &Path) -> Self {
        Self {
            home: home.to_owned(),
            channels: FxHashMap::default(),
            backlogged: FxHashSet::default(),
        }
    }

    /// Gives the end that the program reads.
    pub fn create(&mut self, id: u32) -> io::Result<OwnedFd> {
        let (fifo, reader) = open_fifo(&Location::channel_path(&self.home, id))?;
        self.channels.insert(id, Channel { fifo, backlog: VecDeque::new() });
        Ok(reader)
    }

    pub fn destroy(&mut self, id: u32) {
        self.channels.remove(&id);
        let _ = std::fs::remove_file(Location::channel_path(&self.home, id));
    }

    pub fn send(&mut self, id: u32, token: u64) {
        if let Some(channel) = self.channels.get_mut(&id) {
            channel.backlog.push_back(token);
            if !channel.flush() {
                self.backlogged.insert(id);
            }
        }
    }

    /// Takes back the unread events of an object that is being destroyed.
    pub fn withdraw(&mut self, id: u32, unwanted: impl Fn(u64) -> bool) {
        let Some(channel) = self.channels.get_mut(&id) else { return };
        let mut unread = vec![0; rustix::io::ioctl_fionread(&channel.fifo).unwrap_or(0) as usize];
        let length = rustix::io::read(&channel.fifo, &mut unread[..]).unwrap_or(0);
        for token in unread[..length].as_chunks().0.iter().rev() {
            channel.backlog.push_front(u64::from_ne_bytes(*token));
        }
        channel.backlog.retain(|token| !unwanted(*token));
        if !channel.flush() {
            self.backlogged.insert(id);
        }
    }

    pub fn has_backlog(&self) -> bool {
        !self.backlogged.is_empty()
    }

    pub fn flush_backlogs(&mut self) {
        self.backlogged
            .retain(|id| self.channels.get_mut(id).is_some_and(|channel| !channel.flush()));
    }
}

impl Channel {
    /// True if the backlog is empty afterwards.
    fn flush(&mut self) -> bool {
        // A write of up to PIPE_BUF bytes goes in whole or not at all.
        const TOKENS_PER_WRITE: usize = libc::PIPE_BUF / size_of::<u64>();
        while !self.backlog.is_empty() {
            let bytes: Vec<u8> = self
                .backlog
                .iter()
                .take(TOKENS_PER_WRITE)
                .flat_map(|token| token.to_ne_bytes())
                .collect();
            if rustix::io::write(&self.fifo, &bytes).is_err() {
                return false;
            }
            self.backlog.drain(..bytes.len() / size_of::<u64>());
        }
        true
    }
}
