//! The files and sockets in which a run's records arrive.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::fs::{MemfdFlags, Mode};
use softib_checker::{Journal, Journals, Mailbox, Record};
use softib_control::{Call, Connection, Location};
use tempfile::{NamedTempFile, TempPath};

use super::listener::Listener;

/// Every place to which a run's processes can write their records.
pub struct Inbox {
    journal: NamedTempFile,
    twin: Option<NamedTempFile>,
    /// The daemon writes here what the journal did not take.
    spare: File,
    spare_offset: u64,
    pub mailbox: Mailbox,
    listener: Listener,
    /// For each of the three, the start of a record that is not whole yet.
    unread: [Vec<u8>; 3],
}

impl Inbox {
    /// Makes the files and sockets of a new run.
    pub fn open(daemon: &mut Connection) -> Result<Self> {
        let create = |dir: &Path| NamedTempFile::with_prefix_in("softib-journal-", dir);
        let journal = create(&std::path::absolute(std::env::temp_dir())?)
            .or_else(|error| {
                Location::PARENTS.iter().find_map(|dir| create(dir.as_ref()).ok()).ok_or(error)
            })
            .context("cannot make a file for findings in TMPDIR")?;
        let path = journal.path();
        ensure!(
            path.to_str().is_some_and(|path| !path.contains(':')),
            "TMPDIR must be UTF-8 and have no colon, for {path:?} to hold findings"
        );
        let spare = File::from(rustix::fs::memfd_create("softib-journal", MemfdFlags::CLOEXEC)?);
        daemon.exchange(&Call::Collect(path.into()), &[spare.as_fd()])?;
        let twin_path = Journal::twin_of(path);
        let twin = File::options().write(true).create_new(true).mode(0o600).open(&twin_path);
        let twin = twin
            .and_then(|file| {
                Ok(NamedTempFile::from_parts(file, TempPath::try_from_path(twin_path)?))
            })
            .ok();
        let mailbox = Mailbox::new()?;
        let listener = Listener::start(mailbox, path).context("cannot listen for findings")?;
        Ok(Self {
            journal,
            twin,
            spare,
            spare_offset: 0,
            mailbox,
            listener,
            unread: Default::default(),
        })
    }

    pub fn path(&self) -> &Path {
        self.journal.path()
    }

    /// The records that have come since the last call, with stacks before the findings that name
    /// them.
    pub fn take_records(&mut self) -> io::Result<Vec<Record>> {
        let [from_journal, from_spare, from_mailbox] = &mut self.unread;
        from_mailbox.extend(self.listener.take());
        self.journal.read_to_end(from_journal)?;
        // The file's own offset is the daemon's too.
        let mut piece = [0; 1 << 14];
        while let length @ 1.. = rustix::io::pread(&self.spare, &mut piece, self.spare_offset)? {
            from_spare.extend(&piece[..length]);
            self.spare_offset += length as u64;
        }
        let mut records: Vec<_> = self.unread.iter_mut().flat_map(Journals::take_records).collect();
        records.sort_by_key(|record| !matches!(record, Record::Stack(..)));
        Ok(records)
    }

    /// Fails if an error was found that did not arrive.
    pub fn check_complete(&self) -> Result<()> {
        for file in self.twin.iter().chain([&self.journal]) {
            ensure!(
                !Mode::from_raw_mode(file.as_file().metadata()?.mode())
                    .contains(Journal::LOSS_MARK),
                "an error was found, but could not be written to {}: was that removed, is its file \
                 system full, or had the program no descriptor left?",
                self.path().display()
            );
        }
        Ok(())
    }
}
