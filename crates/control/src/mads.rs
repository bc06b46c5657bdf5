//! The socket that stands for a umad device: one message for each MAD or RMPP transfer.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use softib_wire::mad::MAD_LENGTH;
use zerocopy::{FromBytes, Immutable, IntoBytes};

const DESCRIPTOR_SPACE: usize = rustix::cmsg_space!(ScmRights(1));

/// Precedes each message on the socket of a port that libibumad has open, in both directions.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct MadLabel {
    /// Of the whole message. One that is longer than [`Self::LONGEST_INLINE`] comes in a file,
    /// and only its first MAD follows the label.
    pub length: u32,
    pub agent: u32,
    /// An errno, on a send that comes back.
    pub status: i32,
    /// Negative: for ever.
    pub timeout_ms: i32,
    pub retries: u32,
    pub qpn: u32,
    pub lid: u16,
    pub has_gid: u16,
    pub gid: [u8; 16],
}

impl MadLabel {
    pub const LONGEST_INLINE: usize = 16 << 10;
    pub const AGENTS: usize = 32;

    /// Sends `message` under this label, whose length is ignored.
    pub fn send(mut self, socket: BorrowedFd<'_>, message: &[u8]) -> io::Result<()> {
        self.length = message.len() as u32;
        let file = (message.len() > Self::LONGEST_INLINE).then(|| in_file(message)).transpose()?;
        let rights = file.as_ref().map(|file| [file.as_fd()]);
        let mut space = [MaybeUninit::uninit(); DESCRIPTOR_SPACE];
        let mut control = SendAncillaryBuffer::new(&mut space);
        for rights in rights.iter() {
            control.push(SendAncillaryMessage::ScmRights(rights));
        }
        let inline = if file.is_some() { &message[..MAD_LENGTH] } else { message };
        let parts = [IoSlice::new(self.as_bytes()), IoSlice::new(inline)];
        retry_on_intr(|| rustix::net::sendmsg(socket, &parts, &mut control, SendFlags::NOSIGNAL))?;
        Ok(())
    }

    /// Gives the next message's label and as much of its start as fits, and leaves it queued.
    /// Never waits. A closed socket is `UnexpectedEof`.
    pub fn peek(socket: BorrowedFd<'_>, start: &mut [u8]) -> io::Result<Self> {
        Self::read(socket, start, &mut RecvAncillaryBuffer::default(), RecvFlags::PEEK)
    }

    /// Takes the next message. `room` gives the place for one that came in a file.
    pub fn receive<'a>(
        socket: BorrowedFd<'_>,
        buffer: &'a mut [u8],
        room: impl FnOnce(&'a mut [u8], usize) -> Option<&'a mut [u8]>,
    ) -> io::Result<(Self, &'a [u8])> {
        let mut space = [MaybeUninit::uninit(); DESCRIPTOR_SPACE];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let label = Self::read(socket, buffer, &mut control, RecvFlags::CMSG_CLOEXEC)?;
        let length = label.length as usize;
        if length <= Self::LONGEST_INLINE {
            return Ok((label, buffer.get(..length).ok_or(rustix::io::Errno::MSGSIZE)?));
        }
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut rights) => rights.next(),
            _ => None,
        });
        let message = room(buffer, length).ok_or(rustix::io::Errno::MSGSIZE)?;
        File::from(file.ok_or(rustix::io::Errno::MFILE)?).read_exact_at(message, 0)?;
        Ok((label, message))
    }

    fn read(
        socket: BorrowedFd<'_>,
        buffer: &mut [u8],
        control: &mut RecvAncillaryBuffer<'_>,
        flags: RecvFlags,
    ) -> io::Result<Self> {
        let mut label = Self::default();
        let mut parts = [IoSliceMut::new(label.as_mut_bytes()), IoSliceMut::new(buffer)];
        let received =
            rustix::net::recvmsg(socket, &mut parts, control, flags | RecvFlags::DONTWAIT)?;
        if received.bytes < size_of::<Self>() {
            Err(io::ErrorKind::UnexpectedEof.into())
        } else {
            Ok(label)
        }
    }
}

/// Puts bytes in a memory file, as they can be far longer than a message.
pub fn in_file(bytes: &[u8]) -> io::Result<File> {
    let mut file =
        File::from(rustix::fs::memfd_create("softib-message", rustix::fs::MemfdFlags::CLOEXEC)?);
    file.write_all(bytes)?;
    io::Seek::rewind(&mut file)?;
    Ok(file)
}
